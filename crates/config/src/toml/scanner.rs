//! Reads TOML token by token, in constant memory.
//!
//! The `toml` crate first collects all tokens of a file, at 48 bytes for each blank line or comma.
//! This scanner uses that crate's lexer and decoders, but stores no tokens.

use std::borrow::Cow;

use toml_parser::decoder::ScalarKind;
use toml_parser::lexer::{Lexer, TokenKind};
use toml_parser::{ParseError, Raw, Span};

use super::syntax_errors;
use crate::Error;
use crate::source::Source;

/// The deepest nesting of lists and tables. A valid configuration has at most three levels.
const MAX_DEPTH: usize = 16;

pub(super) enum Value<'a> {
    /// The text is decoded: without quotes, escapes, underscores or a radix's prefix.
    Scalar(ScalarKind, Cow<'a, str>),
    Array,
    Table,
}

pub(super) struct Scanner<'a> {
    source: &'a Source,
    lexer: Lexer<'a>,
    /// The next token. Its span counts from the start of the file.
    kind: TokenKind,
    span: Span,
}

impl<'a> Scanner<'a> {
    /// A token must start at `offset`.
    pub(super) fn at(source: &'a Source, offset: usize) -> Self {
        let mut scanner = Self {
            source,
            lexer: toml_parser::Source::new(&source.text()[offset..]).lex(),
            kind: TokenKind::Eof,
            span: Span::new_unchecked(offset, offset),
        };
        scanner.advance();
        scanner
    }

    /// Where the next token starts.
    pub(super) fn offset(&self) -> usize {
        self.span.start()
    }

    pub(super) fn peek(&self) -> TokenKind {
        self.kind
    }

    /// Takes the next token if it is of this kind.
    pub(super) fn take(&mut self, kind: TokenKind) -> bool {
        let is_next = self.kind == kind;
        if is_next {
            self.advance();
        }
        is_next
    }

    pub(super) fn expect(&mut self, kind: TokenKind) -> Result<(), Error> {
        match self.take(kind) {
            true => Ok(()),
            false => Err(self.error(&format!("expected {}", kind.description()))),
        }
    }

    /// Skips spaces, comments and line ends.
    pub(super) fn skip_blanks(&mut self) -> Result<(), Error> {
        loop {
            match self.kind {
                TokenKind::Whitespace => self.advance(),
                TokenKind::Comment | TokenKind::Newline => self.end_line()?,
                _ => return Ok(()),
            }
        }
    }

    /// Only spaces and a comment may be left on the line.
    pub(super) fn end_line(&mut self) -> Result<(), Error> {
        self.take(TokenKind::Whitespace);
        if self.kind == TokenKind::Comment {
            self.decode(self.span, |raw, error| raw.decode_comment(error))?;
            self.advance();
        }
        match self.kind {
            TokenKind::Eof => return Ok(()),
            // The lexer takes a lone CR for a line end too.
            TokenKind::Newline => self.decode(self.span, |raw, error| raw.decode_newline(error))?,
            _ => {}
        }
        self.expect(TokenKind::Newline)
    }

    /// Takes one part of a dotted key and the spaces around it. Returns the part and its offset.
    pub(super) fn key(&mut self) -> Result<(Cow<'a, str>, usize), Error> {
        self.take(TokenKind::Whitespace);
        if self.kind != TokenKind::Atom && self.kind.encoding().is_none() {
            return Err(self.error("expected a key"));
        }
        let (mut key, offset) = (Cow::Borrowed(""), self.offset());
        self.decode(self.span, |raw, error| raw.decode_key(&mut key, error))?;
        self.advance();
        self.take(TokenKind::Whitespace);
        Ok((key, offset))
    }

    /// Takes the `=` after a key. An inline table may have line breaks around it.
    pub(super) fn equals(&mut self, is_inline: bool) -> Result<(), Error> {
        if is_inline {
            self.skip_blanks()?;
        }
        self.expect(TokenKind::Equals)?;
        self.take(TokenKind::Whitespace);
        if is_inline {
            self.skip_blanks()?;
        }
        Ok(())
    }

    /// Takes a whole scalar, or the opening bracket of an array or a table.
    pub(super) fn value(&mut self) -> Result<Value<'a>, Error> {
        if self.take(TokenKind::LeftSquareBracket) {
            return Ok(Value::Array);
        }
        if self.take(TokenKind::LeftCurlyBracket) {
            return Ok(Value::Table);
        }
        let mut span = self.span;
        let is_bare = |kind| matches!(kind, TokenKind::Atom | TokenKind::Dot);
        let encoding = self.kind.encoding();
        if encoding.is_some() {
            self.advance();
        } else if is_bare(self.kind) {
            // A fraction has a dot in it, and a date may have a space.
            while is_bare(self.kind)
                || self.take(TokenKind::Whitespace) && self.kind == TokenKind::Atom
            {
                span = span.append(self.span);
                self.advance();
            }
        } else {
            return Err(self.error("expected a value"));
        }
        let mut text = Cow::Borrowed("");
        let kind = self.decode(span, |raw, error| {
            Raw::new_unchecked(raw.as_str(), encoding, span).decode_scalar(&mut text, error)
        })?;
        Ok(Value::Scalar(kind, text))
    }

    /// Moves to the next item of an array or a table, or else past its closing bracket.
    fn next_item(&mut self, close: TokenKind, is_first: bool) -> Result<bool, Error> {
        self.skip_blanks()?;
        if !is_first && self.kind != close {
            if !self.take(TokenKind::Comma) {
                return Err(self.error(&format!("expected `,` or {}", close.description())));
            }
            self.skip_blanks()?;
        }
        Ok(!self.take(close))
    }

    /// Calls `read` for each item up to the closing bracket.
    pub(super) fn each_item(
        &mut self,
        close: TokenKind,
        mut read: impl FnMut(&mut Self) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut is_first = true;
        while self.next_item(close, std::mem::take(&mut is_first))? {
            read(self)?;
        }
        Ok(())
    }

    /// Takes a whole value, and checks only its syntax.
    pub(super) fn skip_value(&mut self) -> Result<(), Error> {
        self.skip_nested(0)
    }

    fn skip_nested(&mut self, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH {
            return Err(self.error("arrays and tables are nested too deeply"));
        }
        match self.value()? {
            Value::Scalar(..) => Ok(()),
            Value::Array => self.each_item(TokenKind::RightSquareBracket, |scanner| {
                scanner.skip_nested(depth + 1)
            }),
            Value::Table => self.each_item(TokenKind::RightCurlyBracket, |scanner| {
                scanner.key()?;
                while scanner.take(TokenKind::Dot) {
                    scanner.key()?;
                }
                scanner.equals(true)?;
                scanner.skip_nested(depth + 1)
            }),
        }
    }

    fn advance(&mut self) {
        let start = self.span.end();
        let token = self.lexer.next();
        self.kind = token.map_or(TokenKind::Eof, |token| token.kind());
        let len = token.map_or(0, |token| token.span().len());
        self.span = Span::new_unchecked(start, start + len);
    }

    fn decode<T>(
        &self,
        span: Span,
        decoder: impl FnOnce(Raw<'a>, &mut Option<ParseError>) -> T,
    ) -> Result<T, Error> {
        let text = &self.source.text()[span.start()..span.end()];
        let mut error = None;
        let decoded = decoder(
            Raw::new_unchecked(text, self.kind.encoding(), span),
            &mut error,
        );
        error.map_or(Ok(decoded), |error| {
            Err(syntax_errors::explain(
                self.source,
                span.start(),
                error.description(),
            ))
        })
    }

    fn error(&self, message: &str) -> Error {
        syntax_errors::explain(self.source, self.offset(), message)
    }
}
