//! Settings that have a name but are not built yet. They are refused, never ignored.

use crate::Error;

/// The value with which an unsupported key asks for nothing, and is accepted.
#[derive(Clone, Copy)]
pub(crate) enum Neutral {
    EmptyList,
    False,
}

pub(crate) struct Key {
    pub(crate) name: &'static str,
    pub(crate) neutral: Neutral,
    instead: &'static str,
}

pub(crate) const KEYS: &[Key] = &[
    Key {
        name: "pre_up",
        neutral: Neutral::EmptyList,
        instead: "run the commands before `tightwire up`, for instance with systemd's ExecStartPre=",
    },
    Key {
        name: "post_up",
        neutral: Neutral::EmptyList,
        instead: "run the commands once `tightwire show` succeeds",
    },
    Key {
        name: "pre_down",
        neutral: Neutral::EmptyList,
        instead: "run the commands before `tightwire down`",
    },
    Key {
        name: "post_down",
        neutral: Neutral::EmptyList,
        instead: "run the commands after `tightwire down`",
    },
    Key {
        name: "dns",
        neutral: Neutral::EmptyList,
        instead: "set the servers with `resolvectl dns` or resolvconf once the tunnel is up",
    },
    Key {
        name: "save_config",
        neutral: Neutral::False,
        instead: "make changes in this file",
    },
];

/// A key, those of its values that are not built, and what to do instead.
const VALUES: &[(&str, &[&str], &str)] = &[(
    "ports",
    &["auto"],
    r#"name the NICs, as in ports = ["lan0", "wan0"] or --ports lan0,wan0"#,
)];

pub(crate) fn wg_quick_file() -> Error {
    Error::new(
        "wg-quick `.conf` files are not supported yet",
        "write the settings as TOML in a `.toml` file; docs/configuration.md maps wg-quick's keys",
    )
}

pub(crate) fn metrics() -> Error {
    Error::new(
        "[metrics] is not supported yet",
        "remove the section, and read the counters with `tightwire show --json`",
    )
}

impl Key {
    pub(crate) fn refusal(&self) -> Error {
        Error::new(
            format!("`{}` is not supported yet", self.name),
            format!("remove it, and {}", self.instead),
        )
    }
}

/// Fails if `value` is a value of `key` that is not built yet.
pub(crate) fn check_value(key: &str, value: &str) -> Result<(), Error> {
    let listed = VALUES
        .iter()
        .find(|(name, values, _)| *name == key && values.contains(&value));
    match listed {
        Some((_, _, instead)) => Err(Error::new(
            format!("\"{value}\" is not supported yet"),
            *instead,
        )),
        None => Ok(()),
    }
}
