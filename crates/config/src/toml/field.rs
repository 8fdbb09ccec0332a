//! Typed access to a parsed document, with errors that name the line and the key.

use std::fmt::Display;
use std::ops::RangeInclusive;

use ::toml::Spanned;
use ::toml::de::{DeTable, DeValue};

use super::schema::{self, Schema};
use crate::Error;
use crate::draft::{List, Placed};
use crate::source::{Place, Source};

/// A table whose keys are all known.
pub(super) struct Section<'a, 'doc> {
    source: &'a Source,
    table: &'doc DeTable<'a>,
    offset: usize,
}

impl<'a, 'doc> Section<'a, 'doc> {
    pub(super) fn root(source: &'a Source, table: &'doc DeTable<'a>) -> Result<Self, Error> {
        let root = Self {
            source,
            table,
            offset: 0,
        };
        root.checked(&schema::ROOT)
    }

    fn checked(self, schema: &Schema) -> Result<Self, Error> {
        let unknown = self.table.keys().filter(|key| !schema.has(key.get_ref()));
        if let Some(key) = unknown.min_by_key(|key| key.span().start) {
            let place = self.source.place(key.span().start);
            return Err(schema.explain_unknown(key.get_ref()).at(place));
        }
        Ok(self)
    }

    pub(super) fn place(&self) -> Place<'a> {
        self.source.place(self.offset)
    }

    pub(super) fn field(&self, key: &'static str) -> Option<Field<'a, 'doc>> {
        self.table.get(key).map(|value| Field {
            source: self.source,
            key,
            value,
        })
    }

    /// `[name]`
    pub(super) fn section(&self, schema: &Schema) -> Result<Option<Self>, Error> {
        self.value(schema.name, |field| field.section(schema))
    }

    /// Every `[[name]]`.
    pub(super) fn sections(&self, schema: &Schema) -> Result<Vec<Self>, Error> {
        let Some(field) = self.field(schema.name) else {
            return Ok(Vec::new());
        };
        let items = field.items().map_err(|_| field.wrong_header(schema))?;
        items.map(|item| item.section(schema)).collect()
    }

    pub(super) fn value<T>(
        &self,
        key: &'static str,
        read: impl FnOnce(&Field<'a, 'doc>) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        self.field(key).as_ref().map(read).transpose()
    }

    pub(super) fn placed<T>(
        &self,
        key: &'static str,
        read: impl FnOnce(&Field<'a, 'doc>) -> Result<T, Error>,
    ) -> Result<Option<Placed<'a, T>>, Error> {
        self.value(key, |field| field.placed(read))
    }

    pub(super) fn values<T>(
        &self,
        key: &'static str,
        mut parser: impl FnMut(&str) -> Result<T, Error>,
    ) -> Result<Vec<T>, Error> {
        match self.field(key) {
            Some(field) => field.items()?.map(|item| item.parse(&mut parser)).collect(),
            None => Ok(Vec::new()),
        }
    }

    /// An absent list is an empty one.
    pub(super) fn list<T>(
        &self,
        key: &'static str,
        read: impl Fn(&Field<'a, 'doc>) -> Result<T, Error>,
    ) -> Result<List<'a, T>, Error> {
        match self.field(key) {
            Some(field) => field.items()?.map(|item| item.placed(&read)).collect(),
            None => Ok(Vec::new()),
        }
    }
}

/// A key's value, or one item of its list.
pub(super) struct Field<'a, 'doc> {
    source: &'a Source,
    key: &'static str,
    value: &'doc Spanned<DeValue<'a>>,
}

impl<'a, 'doc> Field<'a, 'doc> {
    pub(super) fn place(&self) -> Place<'a> {
        self.source.place(self.value.span().start)
    }

    pub(super) fn is_string(&self) -> bool {
        matches!(self.value.get_ref(), DeValue::String(_))
    }

    pub(super) fn string(&self) -> Result<String, Error> {
        self.parse(|text| Ok(text.to_owned()))
    }

    /// Reads a string with `parser`, whose error gets this field's line and key.
    pub(super) fn parse<T>(
        &self,
        parser: impl FnOnce(&str) -> Result<T, Error>,
    ) -> Result<T, Error> {
        match self.value.get_ref() {
            DeValue::String(text) => parser(text).map_err(|error| self.blame(error)),
            _ => Err(self.mismatch("a string", "write the value in double quotes")),
        }
    }

    pub(super) fn boolean(&self) -> Result<bool, Error> {
        match self.value.get_ref() {
            DeValue::Boolean(value) => Ok(*value),
            _ => Err(self.mismatch("a boolean", "write true or false, without quotes")),
        }
    }

    pub(super) fn integer<T>(&self, range: RangeInclusive<T>) -> Result<T, Error>
    where
        T: TryFrom<i64> + PartialOrd + Display,
    {
        let cure = || format!("write a number from {} to {}", range.start(), range.end());
        let DeValue::Integer(integer) = self.value.get_ref() else {
            let quotes = if self.is_string() {
                ", without quotes"
            } else {
                ""
            };
            return Err(self.mismatch("a whole number", &(cure() + quotes)));
        };
        i64::from_str_radix(integer.as_str(), integer.radix())
            .ok()
            .and_then(|number| T::try_from(number).ok())
            .filter(|number| range.contains(number))
            .ok_or_else(|| self.blame(Error::new("the number is out of range", cure())))
    }

    /// As in `wg`, "off" is another way to write zero.
    pub(super) fn integer_or_off<T>(&self, highest: T) -> Result<T, Error>
    where
        T: TryFrom<i64> + From<u8> + PartialOrd + Display,
    {
        match self.value.get_ref() {
            DeValue::String(text) if text == "off" => Ok(0.into()),
            _ => self.integer(0.into()..=highest),
        }
    }

    pub(super) fn items(&self) -> Result<impl Iterator<Item = Self>, Error> {
        match self.value.get_ref() {
            DeValue::Array(items) => Ok(items.iter().map(|value| Self { value, ..*self })),
            _ => Err(self.mismatch(
                "a list",
                &format!(
                    "put the items in brackets, with commas between them: {} = [...]",
                    self.key
                ),
            )),
        }
    }

    fn placed<T>(
        &self,
        read: impl FnOnce(&Self) -> Result<T, Error>,
    ) -> Result<Placed<'a, T>, Error> {
        Ok(Placed {
            value: read(self)?,
            place: self.place(),
        })
    }

    fn section(&self, schema: &Schema) -> Result<Section<'a, 'doc>, Error> {
        let DeValue::Table(table) = self.value.get_ref() else {
            return Err(self.wrong_header(schema));
        };
        let section = Section {
            source: self.source,
            table,
            offset: self.value.span().start,
        };
        section.checked(schema)
    }

    fn wrong_header(&self, schema: &Schema) -> Error {
        Error::new(
            format!("`{}` must be written as {}", self.key, schema.header),
            format!("start the section with the line {}", schema.header),
        )
        .at(self.place())
    }

    fn mismatch(&self, expected: &str, cure: &str) -> Error {
        let found = match self.value.get_ref() {
            DeValue::String(_) => "a string",
            DeValue::Integer(_) => "a number",
            DeValue::Float(_) => "a fraction",
            DeValue::Boolean(_) => "a boolean",
            DeValue::Datetime(_) => "a date or time",
            DeValue::Array(_) => "a list",
            DeValue::Table(_) => "a table",
        };
        let cause = format!("expected {expected}, found {found}");
        self.blame(Error::new(cause, cure))
    }

    fn blame(&self, error: Error) -> Error {
        error.about(self.key).at(self.place())
    }
}
