//! `explain`: asks a running tunnel how it would forward a packet.

use crate::Failure;
use crate::api::control_socket::{self, Request};
use crate::api::explanation::{self, Explanation, Question, Step};
use crate::cli::{args, rule_text, terminal};
use crate::text::escape;

pub fn run(name: &str, mut question: Question) -> Result<(), Failure> {
    if question.source.is_ipv4() != question.destination.is_ipv4() {
        args::misuse("SRC and DST must both be IPv4 or both be IPv6");
    }
    question.namespace = explanation::network_namespace();
    let steps: Explanation = control_socket::ask(name, Request::Explain(question))?
        .ok_or_else(|| control_socket::not_running(name))?;
    let line =
        |heading: &str, text: &str| format!("{:<10}{}\n", format!("{heading}:"), escape(text));
    let mut lines = String::new();
    for Step(heading, text, rule) in &steps {
        lines += &line(heading, text);
        lines.extend(
            rule.as_ref()
                .and_then(rule_text::of)
                .map(|it| line("rule", &it)),
        );
    }
    terminal::print(lines)
}
