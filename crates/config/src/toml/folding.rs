//! Hides long runs of blank and comment lines from `toml_edit`, which needs 50 bytes for each line.

use std::fmt::Write;

use toml_parser::Source;
use toml_parser::lexer::TokenKind;
use zeroize::Zeroizing;

/// Starts the placeholder comment that replaces a run. U+10FFFD is a private-use character.
const MARK: &str = "#\u{10fffd}";
/// Runs with fewer lines are not folded.
const LONG_RUN: usize = 16;

/// A text in which each long run has become one numbered comment.
pub(crate) struct Folded<'a> {
    pub(crate) text: Zeroizing<String>,
    runs: Vec<&'a str>,
}

impl<'a> Folded<'a> {
    pub(crate) fn new(whole: &'a str) -> Self {
        let mut text = Zeroizing::new(String::with_capacity(whole.len()));
        let (mut runs, mut copied) = (Vec::new(), 0);
        let may_fold = !whole.contains(MARK);
        // `run` covers the complete lines since the last setting, without that setting's own line.
        let (mut run, mut line_ends) = (0..0, 0);
        for token in Source::new(whole).lex() {
            match token.kind() {
                TokenKind::Whitespace | TokenKind::Comment => {}
                TokenKind::Newline => {
                    let end = token.span().end();
                    run = if line_ends == 0 { end } else { run.start }..end;
                    line_ends += 1;
                }
                _ => {
                    if std::mem::take(&mut line_ends) > LONG_RUN && may_fold {
                        let before = &whole[copied..run.start];
                        writeln!(text, "{before}{MARK}{}", runs.len()).expect("a string grows");
                        runs.push(&whole[run.clone()]);
                        copied = run.end;
                    }
                }
            }
        }
        text.push_str(&whole[copied..]);
        Self { text, runs }
    }

    /// An upper estimate of the memory that `toml_edit` needs to edit the text.
    pub(crate) fn bytes_to_edit(&self) -> usize {
        const PER_TOKEN: usize = 400;
        Source::new(&self.text).lex().count() * PER_TOKEN + 8 * self.text.len()
    }

    /// Restores each run whose placeholder is still in the edited text.
    pub(crate) fn unfold(&self, edited: &str) -> Zeroizing<String> {
        let folded: usize = self.runs.iter().map(|run| run.len()).sum();
        let mut whole = Zeroizing::new(String::with_capacity(edited.len() + folded));
        for line in edited.split_inclusive('\n') {
            let number = line
                .strip_prefix(MARK)
                .and_then(|it| it.trim().parse().ok());
            let run = number.and_then(|number: usize| self.runs.get(number));
            whole.push_str(run.unwrap_or(&line));
        }
        whole
    }
}
