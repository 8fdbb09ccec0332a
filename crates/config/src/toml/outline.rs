//! Finds a file's sections, and where each of their values starts.
//!
//! The scan stops at the first unknown key, so it stores only what a configuration can use.

use toml_parser::lexer::TokenKind::{
    Dot, Eof, LeftCurlyBracket, LeftSquareBracket, RightCurlyBracket, RightSquareBracket,
};

use super::field::Section;
use super::scanner::Scanner;
use super::schema::{PEER, Schema};
use super::syntax_errors;
use crate::Error;
use crate::source::Source;

/// The ways in which TOML lets a section be written.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    /// `[interface]` or `[[peer]]`
    Header,
    /// `interface.mtu = 1420`
    Dotted,
    /// `interface = { mtu = 1420 }` or `peer = [{ ... }]`
    Inline,
}

pub(super) struct Outline<'a> {
    source: &'a Source,
    /// At most one group for each schema. Only the peers' group can have several sections.
    groups: Vec<Group<'a>>,
}

struct Group<'a> {
    schema: &'static Schema,
    form: Form,
    sections: Vec<Section<'a>>,
}

impl<'a> Outline<'a> {
    /// Checks the syntax of the whole file.
    pub(super) fn read(source: &'a Source) -> Result<Self, Error> {
        let groups = Vec::new();
        let mut outline = Self { source, groups };
        let mut scanner = Scanner::at(source, 0);
        // The group of the last header.
        let mut current = None;
        loop {
            scanner.skip_blanks()?;
            match (scanner.peek(), current) {
                (Eof, _) => return Ok(outline),
                (LeftSquareBracket, _) => current = Some(outline.read_header(&mut scanner)?),
                (_, Some(group)) => outline.groups[group].read_setting(&mut scanner)?,
                (_, None) => outline.read_before_headers(&mut scanner)?,
            }
            scanner.end_line()?;
        }
    }

    pub(super) fn sections(&self, schema: &Schema) -> &[Section<'a>] {
        let group = self.groups.iter().find(|it| it.schema.name == schema.name);
        group.map_or(&[], |group| &group.sections)
    }

    pub(super) fn is_inline(&self, schema: &Schema) -> bool {
        (self.groups.iter()).any(|it| it.schema.name == schema.name && it.form == Form::Inline)
    }

    fn read_header(&mut self, scanner: &mut Scanner<'a>) -> Result<usize, Error> {
        let (source, start) = (self.source, scanner.offset());
        scanner.expect(LeftSquareBracket)?;
        let is_double = scanner.take(LeftSquareBracket);
        let schema = self.read_name(scanner)?;
        if scanner.take(Dot) {
            let (key, _) = read_key(source, schema, scanner)?;
            return Err(not_a_section(key).at(source.place(start)));
        }
        scanner.expect(RightSquareBracket)?;
        if is_double {
            scanner.expect(RightSquareBracket)?;
        }
        if is_double != is_peer(schema) {
            return Err(schema.explain_wrong_form().at(source.place(start)));
        }
        let group = self.group(schema, Form::Header, start)?;
        self.groups[group].open(source, start)?;
        Ok(group)
    }

    fn read_before_headers(&mut self, scanner: &mut Scanner<'a>) -> Result<(), Error> {
        let (source, start) = (self.source, scanner.offset());
        let schema = self.read_name(scanner)?;
        if scanner.take(Dot) {
            if is_peer(schema) {
                return Err(schema.explain_wrong_form().at(source.place(start)));
            }
            let group = self.group(schema, Form::Dotted, start)?;
            let group = &mut self.groups[group];
            if group.sections.is_empty() {
                group.open(source, start)?;
            }
            return group.read_setting(scanner);
        }
        scanner.equals(false)?;
        let group = self.group(schema, Form::Inline, start)?;
        let group = &mut self.groups[group];
        if !is_peer(schema) {
            return group.read_inline(source, scanner);
        }
        if !scanner.take(LeftSquareBracket) {
            return Err(schema.explain_wrong_form().at(source.place(start)));
        }
        scanner.each_item(RightSquareBracket, |it| group.read_inline(source, it))
    }

    fn read_name(&self, scanner: &mut Scanner<'a>) -> Result<&'static Schema, Error> {
        let (name, offset) = scanner.key()?;
        Schema::of_section(&name).map_err(|error| error.at(self.source.place(offset)))
    }

    /// Finds or adds the schema's group. Only `[[peer]]` headers and dotted keys may repeat a name.
    fn group(&mut self, schema: &'static Schema, form: Form, at: usize) -> Result<usize, Error> {
        let known = self
            .groups
            .iter()
            .position(|it| it.schema.name == schema.name);
        let may_repeat = form == Form::Dotted || form == Form::Header && is_peer(schema);
        match known {
            Some(group) if may_repeat && self.groups[group].form == form => Ok(group),
            Some(_) => Err(syntax_errors::explain(self.source, at, "duplicate key")),
            None => {
                let sections = Vec::new();
                self.groups.push(Group {
                    schema,
                    form,
                    sections,
                });
                Ok(self.groups.len() - 1)
            }
        }
    }
}

impl<'a> Group<'a> {
    /// Starts a section. First checks that the previous peer has a key, since a file could hold
    /// millions of empty sections.
    fn open(&mut self, source: &'a Source, offset: usize) -> Result<(), Error> {
        if let Some(last) = self.sections.last() {
            last.public_key()?;
        }
        source.count_peer(source.place(offset))?;
        self.sections.push(Section::new(source, offset));
        Ok(())
    }

    fn read_inline(&mut self, source: &'a Source, scanner: &mut Scanner<'a>) -> Result<(), Error> {
        let start = scanner.offset();
        if !scanner.take(LeftCurlyBracket) {
            return Err(self.schema.explain_wrong_form().at(source.place(start)));
        }
        self.open(source, start)?;
        scanner.each_item(RightCurlyBracket, |it| self.read_setting(it))
    }

    /// Adds `key = value` to the section that was opened last.
    fn read_setting(&mut self, scanner: &mut Scanner<'a>) -> Result<(), Error> {
        let section = self.sections.last_mut().expect("a section is open");
        let source = section.source();
        let (key, start) = read_key(source, self.schema, scanner)?;
        if scanner.take(Dot) {
            return Err(not_a_section(key).at(source.place(start)));
        }
        if section.field(key).is_some() {
            return Err(syntax_errors::explain(source, start, "duplicate key"));
        }
        scanner.equals(self.form == Form::Inline)?;
        section.add(key, scanner.offset());
        scanner.skip_value()
    }
}

fn read_key(
    source: &Source,
    schema: &Schema,
    scanner: &mut Scanner<'_>,
) -> Result<(&'static str, usize), Error> {
    let (key, offset) = scanner.key()?;
    let known = schema.key(&key);
    Ok((known.map_err(|it| it.at(source.place(offset)))?, offset))
}

fn is_peer(schema: &Schema) -> bool {
    schema.name == PEER.name
}

fn not_a_section(key: &str) -> Error {
    let cause = format!("`{key}` is a setting, and has no keys of its own");
    Error::new(cause, format!("write it as {key} = ..."))
}
