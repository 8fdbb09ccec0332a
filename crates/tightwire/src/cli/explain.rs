//! `explain`: asks a running tunnel how it would forward a packet.

use crate::Failure;
use crate::api::control_socket::{self, Request};
use crate::api::explanation::{Explanation, Question};
use crate::cli::{args, terminal};
use crate::text::escape;

pub fn run(name: &str, question: Question) -> Result<(), Failure> {
    if question.source.is_ipv4() != question.destination.is_ipv4() {
        args::misuse("SRC and DST must both be IPv4 or both be IPv6");
    }
    let steps: Explanation = control_socket::ask(name, Request::Explain(question))?
        .ok_or_else(|| control_socket::not_running(name))?;
    let line = |(heading, text): &(String, String)| {
        format!("{:<10}{}\n", format!("{heading}:"), escape(text))
    };
    terminal::print(steps.iter().map(line).collect::<String>())
}
