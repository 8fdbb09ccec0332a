//! Fuzz target: the state file.

use tightwire_fuzz::fuzz;

use super::State;
use super::json::parse;
use super::tests::file;
use crate::PrefixChange::{Add, Remove};

#[test]
fn state_files() {
    let file = file();
    let saved = include_str!("version-1.json");
    let with_host_bits = saved.replace("10.0.3.0/24", "10.0.3.1/24");
    fuzz(5000, &[saved, &with_host_bits], |input| {
        let state = match parse::<State>(input) {
            Ok(state) => state,
            Err(cause) => {
                assert!(!cause.contains("AwMD"), "a key is quoted: {cause}");
                return false;
            }
        };
        let is_restorable = state.is_fully_restorable(&file);
        let Some(recovery) = state.recover(&file) else {
            assert!(!is_restorable);
            return false;
        };
        let prefixes = recovery.change.peers.iter().flat_map(|it| &it.prefixes);
        for Add(net) | Remove(net) in prefixes {
            assert_eq!(*net, net.trunc());
        }
        true
    });
}
