//! The tokenizer for HLO text, and for attributes whose values are text of their own.

use crate::error::{Error, Quoted, Result, error};
use crate::program::spelling::stray_character;
use crate::system::heap;

/// A position in the text. It is always at the start of a token, because taking one also skips the spaces and comments
/// after it.
///
/// An `is_at` method only looks. An `eat` method takes the token if it is there, and says whether it was. The other
/// methods take what they name, or fail.
#[derive(Clone, Copy)]
pub(super) struct TextCursor<'a> {
    text: &'a str,
    /// The byte offset of the next token.
    offset: usize,
    /// Where the last token that was taken ends.
    end: usize,
}

fn is_in_word(character: char) -> bool {
    character.is_ascii_alphanumeric() || "_.-+".contains(character)
}

impl<'a> TextCursor<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        let mut cursor = Self { text, offset: 0, end: 0 };
        cursor.take(0);
        cursor
    }

    pub(super) fn offset(&self) -> usize {
        self.offset
    }

    /// The offset at which to report an error here. At the end of the text, that is the end of the last token.
    pub(super) fn blamed_offset(&self) -> usize {
        if self.rest().is_empty() { self.end } else { self.offset }
    }

    pub(super) fn rest(&self) -> &'a str {
        &self.text[self.offset..]
    }

    /// Whether the token here is the first of its line.
    pub(super) fn starts_line(&self) -> bool {
        self.text[self.end..self.offset].contains('\n')
    }

    /// Takes the next `len` bytes as a token, and skips the spaces and comments after them.
    fn take(&mut self, len: usize) -> &'a str {
        let (token, mut rest) = self.rest().split_at(len);
        self.end = self.offset + len;
        loop {
            rest = rest.trim_start();
            rest = match rest.as_bytes() {
                [b'/', b'/', ..] => rest.split_once('\n').map_or("", |(_, after)| after),
                [b'/', b'*', ..] if let Some((_, after)) = rest[2..].split_once("*/") => after,
                _ => break,
            };
        }
        self.offset = self.text.len() - rest.len();
        token
    }

    /// The error for finding something other than `what` here.
    pub(super) fn expected(&self, what: impl std::fmt::Display) -> Error {
        match self.rest().split_whitespace().next() {
            None => error!(InvalidArgument, "expected {what}, but the text ends"),
            Some("/*") => error!(InvalidArgument, "this comment has no end"),
            Some(next) => {
                let shown = &next[..next.floor_char_boundary(32)];
                error!(
                    InvalidArgument,
                    "expected {what}, but found {}{}",
                    Quoted(shown),
                    stray_character(shown)
                )
            }
        }
    }

    pub(super) fn is_at(&self, symbol: &str) -> bool {
        self.rest().starts_with(symbol)
    }

    pub(super) fn eat(&mut self, symbol: &str) -> bool {
        let is_there = self.is_at(symbol);
        if is_there {
            self.take(symbol.len());
        }
        is_there
    }

    pub(super) fn expect(&mut self, symbol: &str) -> Result<()> {
        if self.eat(symbol) { Ok(()) } else { Err(self.expected(format_args!("`{symbol}`"))) }
    }

    /// Takes these symbols, one after the other.
    pub(super) fn expect_all(&mut self, symbols: &[&str]) -> Result<()> {
        symbols.iter().try_for_each(|symbol| self.expect(symbol))
    }

    /// The name, keyword or number here. Empty if there is none.
    pub(super) fn peek_word(&self) -> &'a str {
        self.rest().split(|character| !is_in_word(character)).next().unwrap_or_default()
    }

    pub(super) fn eat_word(&mut self, word: &str) -> bool {
        self.peek_word() == word && self.eat(word)
    }

    /// Whether this symbol follows the word here.
    pub(super) fn is_at_word_before(&self, symbol: &str) -> bool {
        let mut ahead = *self;
        ahead.word("").is_ok() && ahead.is_at(symbol)
    }

    /// Takes a word and returns what `parse` makes of it. If that is `None`, it fails and takes nothing. `what`
    /// describes the word in the error.
    pub(super) fn parsed<T>(&mut self, what: &str, parse: impl FnOnce(&'a str) -> Option<T>) -> Result<T> {
        let word = self.peek_word();
        let value =
            Some(word).filter(|word| !word.is_empty()).and_then(parse).ok_or_else(|| self.expected(what))?;
        self.take(word.len());
        Ok(value)
    }

    pub(super) fn word(&mut self, what: &str) -> Result<&'a str> {
        self.parsed(what, Some)
    }

    /// Takes the name of an instruction or a computation, and drops the `%` that it may start with.
    pub(super) fn name(&mut self) -> Result<String> {
        self.eat("%");
        self.word("a name").map(str::to_owned)
    }

    pub(super) fn integer(&mut self) -> Result<i64> {
        self.parsed("an integer", |word| word.parse().ok())
    }

    pub(super) fn boolean(&mut self) -> Result<bool> {
        self.parsed("true or false", |word| word.parse().ok())
    }

    /// Takes a string in single or double quotes. A backslash escapes the next character.
    pub(super) fn string(&mut self) -> Result<String> {
        let quoted = quoted_len(self.rest()).ok_or_else(|| self.expected("a string in quotes"))?;
        let mut characters = self.take(quoted)[1..quoted - 1].chars();
        let mut string = String::new();
        while let Some(character) = characters.next() {
            string.extend(if character == '\\' { characters.next() } else { Some(character) });
        }
        Ok(string)
    }

    /// Takes a comma-separated list in a pair of brackets, such as `"{}"`. `item` is called to take each item.
    pub(super) fn each(
        &mut self,
        brackets: &str,
        mut item: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let (open, close) = brackets.split_at(1);
        self.expect(open)?;
        while !self.eat(close) {
            heap::check()?;
            item(self)?;
            if !self.eat(",") && !self.is_at(close) {
                return Err(self.expected(format_args!("`,` or `{close}`")));
            }
        }
        Ok(())
    }

    /// Like [`each`](Self::each), but collects the items.
    pub(super) fn list<T>(
        &mut self,
        brackets: &str,
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut items = Vec::new();
        self.each(brackets, |cursor| item(cursor).map(|item| items.push(item)))?;
        Ok(items)
    }

    pub(super) fn integers(&mut self, brackets: &str) -> Result<Vec<i64>> {
        self.list(brackets, Self::integer)
    }

    /// Takes pairs of source and target, such as `{{0,1},{1,2}}`.
    pub(super) fn pairs(&mut self) -> Result<Vec<(i64, i64)>> {
        self.list("{}", |cursor| match *cursor.integers("{}")? {
            [source, target] => Ok((source, target)),
            _ => Err(error!(InvalidArgument, "a pair has one source and one target")),
        })
    }

    /// Takes any value without parsing it. The value ends at a space, a comma or a closing bracket that is outside its
    /// own brackets and strings.
    pub(super) fn raw(&mut self) -> Result<&'a str> {
        let rest = self.rest();
        let mut len = 0;
        let mut depth = 0usize;
        while let Some(&byte) = rest.as_bytes().get(len) {
            match byte {
                b'"' => {
                    len += quoted_len(&rest[len..]).ok_or_else(|| self.expected("a string that ends"))? - 1
                }
                b'(' | b'[' | b'{' => depth += 1,
                b')' | b']' | b'}' | b',' | b' ' | b'\t' | b'\n' if depth == 0 => break,
                b')' | b']' | b'}' => depth -= 1,
                _ => {}
            }
            len += 1;
        }
        if len == 0 || depth > 0 {
            Err(self.expected("a value whose brackets close"))
        } else {
            Ok(self.take(len))
        }
    }
}

/// The length of the string that `text` starts with, quotes included.
fn quoted_len(text: &str) -> Option<usize> {
    let mut bytes = text.bytes().enumerate();
    let (_, quote) = bytes.next().filter(|(_, byte)| b"\"'".contains(byte))?;
    loop {
        match bytes.next()? {
            (_, b'\\') => _ = bytes.next(),
            (index, byte) if byte == quote => return Some(index + 1),
            _ => {}
        }
    }
}
