//! Tunnels in and across network namespaces, under controllers, and in the container image.

mod controllers;
mod image;
mod moved_device;
mod same_name;

use std::fs;

use tightwire_tests::TunnelName;

/// The extensions of the tunnel's files in /run/tightwire.
fn files_in_run(name: &TunnelName) -> Vec<String> {
    let entries = fs::read_dir(name.control_socket().parent().unwrap()).unwrap();
    let names = entries.map(|it| it.unwrap().file_name().into_string().unwrap());
    let own = names.filter_map(|it| Some(it.strip_prefix(&format!("{name}."))?.to_owned()));
    own.collect()
}
