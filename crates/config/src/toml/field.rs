//! Typed access to a file's values, with errors that name the line and the key.

use std::fmt::Display;
use std::hash::Hash;
use std::ops::{Range, RangeInclusive};

use tightwire_protocol::PublicKey;
use toml_parser::decoder::ScalarKind;
use toml_parser::lexer::TokenKind;

use super::scanner::{Scanner, Value};
use crate::draft::{List, Placed, add_item};
use crate::source::{Place, Source};
use crate::{Error, secret, value};

/// A table whose keys are all known. A value is read from the text when it is asked for.
pub(super) struct Section<'a> {
    source: &'a Source,
    offset: usize,
    /// Each key, and where its value starts.
    values: Vec<(&'static str, usize)>,
}

impl<'a> Section<'a> {
    pub(super) fn new(source: &'a Source, offset: usize) -> Self {
        Self {
            source,
            offset,
            values: Vec::new(),
        }
    }

    pub(super) fn add(&mut self, key: &'static str, offset: usize) {
        self.values.push((key, offset));
    }

    pub(super) fn source(&self) -> &'a Source {
        self.source
    }

    pub(super) fn place(&self) -> Place<'a> {
        self.source.place(self.offset)
    }

    /// From the section's start to the end of its last value.
    pub(super) fn extent(&self) -> Result<Range<usize>, Error> {
        let Some(&(_, last)) = self.values.last() else {
            return Ok(self.offset..self.offset + 1);
        };
        let mut scanner = Scanner::at(self.source, last);
        scanner.skip_value()?;
        Ok(self.offset..scanner.offset())
    }

    pub(super) fn field(&self, key: &'static str) -> Option<Field<'a>> {
        let &(_, offset) = self.values.iter().find(|(known, _)| *known == key)?;
        Some(Field {
            source: self.source,
            key,
            offset,
        })
    }

    /// Reads `public_key`, the only setting that a peer must have.
    pub(super) fn public_key(&self) -> Result<Placed<'a, PublicKey>, Error> {
        let key = self.placed("public_key", |key| key.parse(secret::key))?;
        key.ok_or_else(|| {
            Error::new(
                "this [[peer]] has no `public_key`",
                r#"add public_key = "...", with what `tightwire pubkey` prints on the peer"#,
            )
            .at(self.place())
        })
    }

    pub(super) fn value<T>(
        &self,
        key: &'static str,
        read: impl FnOnce(&Field<'a>) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        self.field(key).as_ref().map(read).transpose()
    }

    pub(super) fn placed<T>(
        &self,
        key: &'static str,
        read: impl FnOnce(&Field<'a>) -> Result<T, Error>,
    ) -> Result<Option<Placed<'a, T>>, Error> {
        self.value(key, |field| field.placed(read))
    }

    pub(super) fn flag(&self, key: &'static str, default: bool) -> Result<bool, Error> {
        Ok(self.value(key, Field::boolean)?.unwrap_or(default))
    }

    /// Calls `read` for each item. An absent list counts as empty.
    pub(super) fn for_each(
        &self,
        key: &'static str,
        read: impl FnMut(&Field<'a>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.value(key, |field| field.for_each(read)).map(drop)
    }

    pub(super) fn hooks(&self, key: &'static str) -> Result<Vec<String>, Error> {
        let mut hooks = Vec::new();
        self.for_each(key, |item| {
            item.parse(|text| {
                self.source.budget.grow(&mut hooks)?;
                hooks.push(value::hook(text)?);
                Ok(())
            })
        })?;
        Ok(hooks)
    }

    pub(super) fn list<T: Eq + Hash>(
        &self,
        key: &'static str,
        read: impl Fn(&Field<'a>) -> Result<T, Error>,
    ) -> Result<List<'a, T>, Error> {
        Ok(self
            .value(key, |field| field.list(read))?
            .unwrap_or_default())
    }
}

/// A key's value, or one item of its list.
pub(super) struct Field<'a> {
    source: &'a Source,
    key: &'static str,
    offset: usize,
}

impl<'a> Field<'a> {
    pub(super) fn place(&self) -> Place<'a> {
        self.source.place(self.offset)
    }

    pub(super) fn is_string(&self) -> bool {
        matches!(self.value(), Ok(Value::Scalar(ScalarKind::String, _)))
    }

    pub(super) fn string(&self) -> Result<String, Error> {
        self.parse(|text| Ok(text.to_owned()))
    }

    /// Reads a string with `parser`, whose error gets this field's line and key.
    pub(super) fn parse<T>(
        &self,
        parser: impl FnOnce(&str) -> Result<T, Error>,
    ) -> Result<T, Error> {
        match self.value()? {
            Value::Scalar(ScalarKind::String, text) => {
                parser(&text).map_err(|error| self.locate(error))
            }
            _ => Err(self.mismatch("a string", "write the value in double quotes")),
        }
    }

    pub(super) fn boolean(&self) -> Result<bool, Error> {
        match self.value()? {
            Value::Scalar(ScalarKind::Boolean(value), _) => Ok(value),
            _ => Err(self.mismatch("a boolean", "write true or false, without quotes")),
        }
    }

    pub(super) fn integer<T>(&self, range: RangeInclusive<T>) -> Result<T, Error>
    where
        T: TryFrom<i64> + PartialOrd + Display,
    {
        let cure = || format!("write a number from {} to {}", range.start(), range.end());
        let Value::Scalar(ScalarKind::Integer(radix), digits) = self.value()? else {
            let quotes = if self.is_string() {
                ", without quotes"
            } else {
                ""
            };
            return Err(self.mismatch("a whole number", &(cure() + quotes)));
        };
        i64::from_str_radix(&digits, radix.value())
            .ok()
            .and_then(|number| T::try_from(number).ok())
            .filter(|number| range.contains(number))
            .ok_or_else(|| self.locate(Error::new("the number is out of range", cure())))
    }

    /// As in `wg`, "off" is another way to write zero.
    pub(super) fn integer_or_off<T>(&self, highest: T) -> Result<T, Error>
    where
        T: TryFrom<i64> + From<u8> + PartialOrd + Display,
    {
        match self.value()? {
            Value::Scalar(ScalarKind::String, text) if text == "off" => Ok(0.into()),
            _ => self.integer(0.into()..=highest),
        }
    }

    pub(super) fn list<T: Eq + Hash>(
        &self,
        read: impl Fn(&Self) -> Result<T, Error>,
    ) -> Result<List<'a, T>, Error> {
        let mut list = Vec::new();
        self.for_each(|item| {
            let added = add_item(&mut list, item.placed(&read)?, &self.source.budget);
            added.map_err(|error| item.locate(error))
        })?;
        Ok(list)
    }

    fn for_each(&self, mut read: impl FnMut(&Self) -> Result<(), Error>) -> Result<(), Error> {
        let mut scanner = Scanner::at(self.source, self.offset);
        if !scanner.take(TokenKind::LeftSquareBracket) {
            let key = self.key;
            let cure =
                format!("put the items in brackets, with commas between them: {key} = [...]");
            return Err(self.mismatch("a list", &cure));
        }
        scanner.each_item(TokenKind::RightSquareBracket, |scanner| {
            let offset = scanner.offset();
            read(&Self { offset, ..*self })?;
            scanner.skip_value()
        })
    }

    fn value(&self) -> Result<Value<'a>, Error> {
        Scanner::at(self.source, self.offset).value()
    }

    fn placed<T>(
        &self,
        read: impl FnOnce(&Self) -> Result<T, Error>,
    ) -> Result<Placed<'a, T>, Error> {
        Ok(self.place().holding(read(self)?))
    }

    fn mismatch(&self, expected: &str, cure: &str) -> Error {
        let found = match self.value() {
            Ok(Value::Scalar(ScalarKind::String, _)) => "a string",
            Ok(Value::Scalar(ScalarKind::Integer(_), _)) => "a number",
            Ok(Value::Scalar(ScalarKind::Float, _)) => "a fraction",
            Ok(Value::Scalar(ScalarKind::Boolean(_), _)) => "a boolean",
            Ok(Value::Scalar(ScalarKind::DateTime, _)) => "a date or time",
            Ok(Value::Array) => "a list",
            Ok(Value::Table) => "a table",
            Err(error) => return error,
        };
        let cause = format!("expected {expected}, found {found}");
        self.locate(Error::new(cause, cure))
    }

    fn locate(&self, error: Error) -> Error {
        error.about(self.key).at(self.place())
    }
}
