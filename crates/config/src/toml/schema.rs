//! The known sections and keys, and the errors for unknown ones.

use crate::spelling::{fold, nearest};
use crate::{Error, redact};

pub(super) struct Schema {
    pub(super) name: &'static str,
    pub(super) header: &'static str,
    keys: &'static [&'static str],
}

/// The part of the file before the first header. Its keys are the sections.
const ROOT: Schema = Schema {
    name: "",
    header: "",
    keys: &[INTERFACE.name, PEER.name, DATAPLANE.name, METRICS.name],
};

pub(super) const INTERFACE: Schema = Schema {
    name: "interface",
    header: "[interface]",
    keys: &[
        "name",
        "private_key",
        "private_key_file",
        "listen_port",
        "address",
        "mtu",
        "table",
        "fwmark",
        "leak_guard",
        "guard_prefixes",
        "clamp_mss",
        "multipath",
        "source_address",
        "pre_up",
        "post_up",
        "pre_down",
        "post_down",
        "dns",
        "save_config",
    ],
};

pub(super) const PEER: Schema = Schema {
    name: "peer",
    header: "[[peer]]",
    keys: &[
        "name",
        "public_key",
        "preshared_key",
        "preshared_key_file",
        "endpoint",
        "allowed_ips",
        "persistent_keepalive",
    ],
};

pub(super) const DATAPLANE: Schema = Schema {
    name: "dataplane",
    header: "[dataplane]",
    keys: &[
        "ports",
        "threading",
        "lanes",
        "cpus",
        "busy_poll",
        "interrupts",
        "xdp",
        "firewall",
        "bypass_prefixes",
    ],
};

pub(super) const METRICS: Schema = Schema {
    name: "metrics",
    header: "[metrics]",
    keys: &["listen"],
};

const SECTIONS: [&Schema; 4] = [&INTERFACE, &PEER, &DATAPLANE, &METRICS];

impl Schema {
    pub(super) fn of_section(name: &str) -> Result<&'static Self, Error> {
        let known = SECTIONS.into_iter().find(|section| section.name == name);
        known.ok_or_else(|| ROOT.explain_unknown(name))
    }

    pub(super) fn key(&self, key: &str) -> Result<&'static str, Error> {
        let known = self.keys.iter().copied().find(|&known| known == key);
        known.ok_or_else(|| self.explain_unknown(key))
    }

    pub(super) fn explain_wrong_form(&self) -> Error {
        Error::new(
            format!("`{}` must be written as {}", self.name, self.header),
            format!("start the section with the line {}", self.header),
        )
    }

    fn explain_unknown(&self, key: &str) -> Error {
        let shown = redact::quoted(key);
        let unknown = match self.name {
            "" => format!("unknown section or key {shown}"),
            _ => format!("unknown key {shown} in {}", self.header),
        };
        let folded = fold(key);
        let spelled_in = |schema: &Schema| {
            let mut keys = schema.keys.iter().copied();
            keys.find(|known| fold(known) == folded)
        };
        // Under [interface], `listen` more likely means `listen_port` than the key of [metrics].
        let begins_a_key = || {
            self.keys
                .iter()
                .any(|known| fold(known).starts_with(&folded))
        };
        if !begins_a_key()
            && let Some((known, header)) = SECTIONS
                .iter()
                .find_map(|section| Some((spelled_in(section)?, section.header)))
        {
            return Error::new(
                format!("{unknown}: `{known}` belongs in {header}"),
                format!("move it below the {header} line"),
            );
        }
        let nearest = self.spell(nearest(&folded, self.keys.iter().copied()));
        let all: Vec<_> = self.keys.iter().map(|key| self.spell(key)).collect();
        Error::new(
            format!("{unknown}; the nearest known one is {nearest}"),
            format!("correct or remove it; known here: {}", all.join(", ")),
        )
    }

    fn spell(&self, key: &str) -> String {
        match SECTIONS.iter().find(|section| section.name == key) {
            Some(section) => section.header.to_owned(),
            None => format!("`{key}`"),
        }
    }
}
