//! Builders for configuration files, and assertions on errors and warnings.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use tempfile::TempDir;
use tightwire_config::{Config, Error, Overrides, Tunnel, load, save_within};
use tightwire_protocol::{PrivateKey, PublicKey};

/// Four lines, so that whatever a test appends starts on line 5.
pub const INTERFACE: &str = "# A tunnel.\n\n[interface]\nprivate_key_file = \"tw.key\"\n";

/// The cause and the cure for a file that cannot be decoded.
pub const ENCODING_ERROR: &[&str] = &["byte-order mark", "save it as UTF-8", "iconv"];

/// Bytes that look random, as a real key's do.
pub fn bytes(seed: u64) -> [u8; 32] {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ 0x2545_f491_4f6c_dd1d;
    std::array::from_fn(|_| {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        (state >> 32) as u8
    })
}

pub fn key(seed: u64) -> String {
    PublicKey::from_bytes(bytes(seed)).to_base64()
}

/// What `tw.key` holds.
pub fn own_key() -> PrivateKey {
    PrivateKey::from_bytes(bytes(0))
}

/// A `[[peer]]` section of two lines, followed by `rest`.
pub fn peer(seed: u64, rest: &str) -> String {
    format!("[[peer]]\npublic_key = \"{}\"\n{rest}\n", key(seed))
}

/// An `[Interface]` section of two lines, followed by `rest`.
pub fn conf(rest: &str) -> String {
    format!("[Interface]\nPrivateKey = {}\n{rest}", key(0))
}

/// A `[Peer]` section of two lines, followed by `rest`.
pub fn conf_peer(seed: u64, rest: &str) -> String {
    format!("[Peer]\nPublicKey = {}\n{rest}\n", key(seed))
}

pub fn load_one(path: impl Into<PathBuf>) -> Result<Config, Error> {
    load(&[path.into()], &Overrides::default())
}

pub fn save(tunnel: &Tunnel) -> Result<(), Error> {
    save_within(tunnel, usize::MAX)
}

/// A scratch directory that holds `tw.key`.
pub struct Site(TempDir);

impl Site {
    pub fn new() -> Self {
        let site = Self(TempDir::new().unwrap());
        site.write("tw.key", key(0) + "\n");
        site
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        fs::write(self.path(name), contents).unwrap();
        self.chmod(name, 0o600);
        self.path(name)
    }

    pub fn chmod(&self, name: &str, mode: u32) {
        fs::set_permissions(self.path(name), fs::Permissions::from_mode(mode)).unwrap();
    }

    /// Loads `contents` as tw0.toml.
    pub fn load(&self, contents: impl AsRef<[u8]>) -> Result<Config, Error> {
        load_one(self.write("tw0.toml", contents))
    }

    /// Loads `contents` as wg0.conf.
    pub fn load_conf(&self, contents: impl AsRef<[u8]>) -> Result<Config, Error> {
        load_one(self.write("wg0.conf", contents))
    }

    /// Loads the texts as tw0.toml, tw1.toml and so on.
    pub fn load_all(&self, texts: &[String]) -> Result<Config, Error> {
        let files: Vec<_> = (texts.iter().enumerate())
            .map(|(index, text)| self.write(&format!("tw{index}.toml"), text))
            .collect();
        load(&files, &Overrides::default())
    }
}

/// Loads [`INTERFACE`] followed by `rest`.
pub fn tunnel(rest: &str) -> Result<Config, Error> {
    Site::new().load(format!("{INTERFACE}{rest}"))
}

pub fn message(error: &Error) -> String {
    format!("{error}\nhelp: {}", error.help().expect("a cure"))
}

/// `place` is the end of what precedes the cause, such as `tw0.toml:5`.
#[track_caller]
pub fn assert_refused(result: Result<Config, Error>, place: &str, words: &[&str]) {
    let message = message(&result.expect_err(&format!("should be refused with {words:?}")));
    assert_eq!(message.lines().count(), 2, "{message}");
    let (found, _) = message.split_once(": ").unwrap();
    assert!(found.ends_with(place), "not at {place}: {message}");
    for word in words {
        assert!(message.contains(word), "no {word:?} in: {message}");
    }
}

#[track_caller]
pub fn assert_one_warning(config: &Config, words: &[&str]) {
    assert_warnings(config, &[words]);
}

/// Asserts the number of warnings, and that each contains its expected words.
#[track_caller]
pub fn assert_warnings(config: &Config, expected: &[&[&str]]) {
    assert_eq!(
        config.warnings.len(),
        expected.len(),
        "{:?}",
        config.warnings
    );
    for (warning, words) in config.warnings.iter().zip(expected) {
        assert!(words.iter().all(|word| warning.contains(word)), "{warning}");
    }
}

pub fn strings<T: ToString>(items: &[T]) -> Vec<String> {
    items.iter().map(T::to_string).collect()
}
