//! `manual`: the man page and shell completions, from the definition of the command line.

use std::io::{self, Write};

use clap::{Command, CommandFactory, ValueEnum};
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};
use tightwire_sys::Context;

use crate::Failure;
use crate::cli::args::Cli;
use crate::cli::terminal;

const DESCRIPTION: &str = include_str!("description.roff");
const REFERENCE: &str = include_str!("reference.roff");

#[derive(clap::Args)]
pub struct Options {
    /// The man page, or the shell whose completions to print
    #[arg(value_enum, default_value_t = Kind::Man)]
    kind: Kind,
}

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    Man,
    Bash,
    Zsh,
    Fish,
}

pub fn run(options: Options) -> Result<(), Failure> {
    let text = match options.kind {
        Kind::Man => man_page().to("write the man page")?,
        Kind::Bash => completions(Shell::Bash),
        Kind::Zsh => completions(Shell::Zsh),
        Kind::Fish => completions(Shell::Fish),
    };
    terminal::print(text)
}

fn completions(shell: Shell) -> String {
    let mut text = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "tightwire", &mut text);
    String::from_utf8_lossy(&text).into_owned()
}

/// One page for all commands, like wg(8).
fn man_page() -> io::Result<String> {
    let mut program = (Cli::command().disable_help_subcommand(true))
        .mut_subcommands(|command| command.disable_help_flag(true));
    program.build();
    let man = Man::new(program.clone()).title("TIGHTWIRE").section("8");
    // roff would skip an empty date and shift the later fields, so use a zero-width character.
    let man = man.date(r"\&").manual("System Manager's Manual");
    let mut page = Vec::new();
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    man.render_synopsis_section(&mut page)?;
    page.write_all(DESCRIPTION.as_bytes())?;
    man.render_options_section(&mut page)?;
    page.write_all(b".SH COMMANDS\n")?;
    for (name, command) in commands(&program) {
        if !command.is_hide_set() {
            page.write_all(section(&name, command.clone())?.as_bytes())?;
        }
    }
    page.write_all(REFERENCE.as_bytes())?;
    // Each rendered section starts by defining the apostrophe. Keep only one definition.
    let preamble = Roff::new().render();
    Ok(preamble.clone() + &String::from_utf8_lossy(&page).replace(&preamble, ""))
}

/// The commands that run, such as `show` and `peer add`, with their names.
fn commands(parent: &Command) -> Vec<(String, &Command)> {
    let mut all = Vec::new();
    for command in parent.get_subcommands() {
        let name = command.get_name();
        match command.has_subcommands() {
            true => all.extend(
                commands(command)
                    .into_iter()
                    .map(|(inner, it)| (format!("{name} {inner}"), it)),
            ),
            false => all.push((name.to_owned(), command)),
        }
    }
    all
}

fn section(name: &str, mut command: Command) -> io::Result<String> {
    let usage = command.render_usage().to_string();
    let about = command.get_long_about().or(command.get_about());
    let about = about.map(ToString::to_string).unwrap_or_default();
    let mut heading = Roff::new();
    heading.control("SS", [name]);
    heading.text([bold(usage.trim_start_matches("Usage: "))]);
    for paragraph in about.split("\n\n") {
        heading.control("PP", []).text([roman(paragraph)]);
    }
    let mut options = Vec::new();
    Man::new(command).render_options_section(&mut options)?;
    let options = String::from_utf8_lossy(&options).replace(".SH OPTIONS\n", "");
    Ok(heading.render() + &options)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_man_page_has_each_command_with_its_flags() {
        let page = man_page().unwrap().replace(r"\-", "-");
        let (_, text) = page.split_once(".SH COMMANDS\n").unwrap();
        let text = text.split_once(".SH ").unwrap().0.replace('"', "");
        assert!(text.contains(".SS peer add\n"));
        for (name, command) in commands(&Cli::command()) {
            let heading = format!("{name}\n");
            let mut sections = text.split(".SS ");
            let section = sections.find(|section| section.starts_with(&heading));
            assert_eq!(section.is_none(), command.is_hide_set(), "{heading}");
            let shown = command.get_arguments().filter(|flag| !flag.is_hide_set());
            for flag in shown.filter_map(|flag| flag.get_long()) {
                let entry = format!(r"\fB--{flag}\fR");
                assert!(section.is_none_or(|text| text.contains(&entry)), "{flag}");
            }
        }
    }
}
