//! Helpers for the commands that doctor prints: shell quoting, and finding programs and packages.

use std::env;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use crate::text::escape;

/// These are in root's PATH, but may not be in an ordinary user's.
const SBIN_DIRECTORIES: [&str; 3] = ["/usr/local/sbin", "/usr/sbin", "/sbin"];

/// Quotes `text` as one shell word, without characters that could control a terminal.
pub fn quote(text: impl AsRef<OsStr>) -> String {
    let text = text.as_ref();
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"_-+=./:,@%".contains(byte);
    match text.to_str().filter(|text| escape(text) == *text) {
        Some(text) if !text.is_empty() && text.as_bytes().iter().all(is_plain) => text.into(),
        Some(text) => format!("'{}'", text.replace('\'', r"'\''")),
        None => {
            let spell = |byte| match is_plain(byte) {
                true => char::from(*byte).to_string(),
                false => format!("\\{byte:03o}"),
            };
            let spelled = String::from_iter(text.as_bytes().iter().map(spell));
            format!("$'{spelled}'")
        }
    }
}

/// Searches PATH, and with `as_root` also the directories that `up` would have as root.
pub fn has_program(name: &str, as_root: bool) -> bool {
    let path = env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    let roots = SBIN_DIRECTORIES
        .iter()
        .filter(|_| as_root)
        .map(PathBuf::from);
    env::split_paths(&path).chain(roots).any(|folder| {
        let file = folder.join(name).metadata();
        file.is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0)
    })
}

/// The command that installs a package whose name the big distributions agree on.
pub fn install(package: &str) -> String {
    let managers = [
        ("dnf", "install"),
        ("zypper", "install"),
        ("pacman", "-S"),
        ("apk", "add"),
    ];
    let found = managers.into_iter().find(|(it, _)| has_program(it, true));
    let (manager, verb) = found.unwrap_or(("apt-get", "install"));
    format!("{manager} {verb} {package}")
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_shell_reads_back_each_quoted_name() {
        assert_eq!(quote("eth0.10"), "eth0.10");
        let names: [&[u8]; _] = [
            b"",
            b"a b;$(x)`y`*",
            b"it's \\ \"~\"!",
            b"\x1b[2J'1\n",
            b"\xff7",
            "Zürich\u{202e}".as_bytes(),
        ];
        for name in names {
            let word = quote(OsStr::from_bytes(name));
            assert_eq!(escape(&word), word);
            let script = format!("printf '<%s>' {word}");
            let output = Command::new("bash").args(["-c", &script]).output().unwrap();
            assert_eq!(output.stdout, [b"<", name, b">"].concat(), "{word}");
        }
    }
}
