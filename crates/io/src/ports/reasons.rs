//! Puts the reasons of many devices into few words. A bridge may have hundreds of members.

/// The most devices or hooks that a reason names.
const NAMED: usize = 3;

/// Reasons in the order of their first mention, each with the devices that it holds for.
#[derive(Default)]
pub(super) struct Reasons(Vec<(String, Vec<String>)>);

impl Reasons {
    pub fn add(&mut self, device: &str, reasons: impl IntoIterator<Item = String>) {
        for why in reasons {
            let name = device.escape_debug().to_string();
            match self.0.iter_mut().find(|it| it.0 == why) {
                Some((_, names)) if names.contains(&name) => {}
                Some((_, names)) => names.push(name),
                None => self.0.push((why, vec![name])),
            }
        }
    }

    pub fn into_clauses(self) -> Vec<String> {
        let clause = |(why, names): (_, Vec<_>)| format!("{}: {why}", first_few(&names));
        self.0.into_iter().map(clause).collect()
    }
}

/// Lists the first names, and counts the rest.
pub(super) fn first_few(names: &[impl AsRef<str>]) -> String {
    let first = Vec::from_iter(names.iter().take(NAMED).map(AsRef::as_ref)).join(", ");
    match names.len().saturating_sub(NAMED) {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}
