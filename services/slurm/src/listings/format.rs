//! Slurm's three ways to describe a table: `%.9P`, `Partition:.9` and `Partition%9`.

use anyhow::{Context, Result, ensure};
use bus_schema::quote;
use bus_schema::v1::Stream;
use tender_cli::terminal::{printable, write};

use crate::getopt::Given;

pub const MAX_COLUMNS: usize = 256;
pub const MAX_WIDTH: usize = 4096;
const LONG_FORMAT_WIDTH: usize = 20;

/// A column that a command knows.
pub struct Field<T> {
    /// In a format with `%`. A space stands for none.
    pub letter: char,
    /// The first is its own, and the others mean the same.
    pub names: &'static str,
    pub title: &'static str,
    /// In an accounting table. Below 0 is to the left.
    pub width: i16,
    pub cell: fn(&T) -> String,
}

impl<T> Field<T> {
    pub const fn new(
        letter: char,
        names: &'static str,
        title: &'static str,
        cell: fn(&T) -> String,
    ) -> Self {
        Self { letter, names, title, width: 0, cell }
    }

    pub const fn accounting(title: &'static str, width: i16, cell: fn(&T) -> String) -> Self {
        Self { letter: ' ', names: title, title, width, cell }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Width {
    None,
    Fixed(usize),
    /// That of its longest cell.
    Longest,
}

pub struct Column<'a, T> {
    pub field: &'a Field<T>,
    width: Width,
    is_right: bool,
    suffix: String,
}

#[derive(Clone, PartialEq)]
enum Style {
    Plain,
    /// With a rule beneath the titles, and a `+` where a cell is cut.
    Ruled,
    Parsable {
        divider: String,
        at_end_too: bool,
    },
}

pub struct Table<'a, T> {
    prefix: String,
    pub columns: Vec<Column<'a, T>>,
    style: Style,
}

/// A name may be cut short, as in Slurm.
fn named<'a, T>(fields: &'a [Field<T>], name: &str) -> Result<&'a Field<T>> {
    let name = name.trim().to_lowercase();
    let find = |is_it: &dyn Fn(String) -> bool| {
        fields.iter().find(|field| field.names.split(' ').any(|own| is_it(own.to_lowercase())))
    };
    let found = find(&|own| own == name)
        .or_else(|| find(&|own| !name.is_empty() && own.starts_with(&name)));
    found.with_context(|| {
        let known: Vec<_> =
            fields.iter().filter_map(|field| field.names.split(' ').next()).collect();
        format!("Invalid field requested: {}; Tender has {}", quote(&name), known.join(", "))
    })
}

/// Reads `[.][#|WIDTH]`, and returns what follows it.
fn layout(text: &str) -> Result<(bool, Width, &str)> {
    let (is_right, text) =
        text.strip_prefix('.').map_or((false, text.trim_start_matches('-')), |rest| (true, rest));
    if let Some(rest) = text.strip_prefix('#') {
        return Ok((is_right, Width::Longest, rest));
    }
    let rest = text.trim_start_matches(|letter: char| letter.is_ascii_digit());
    let digits = &text[..text.len() - rest.len()];
    let width = if digits.is_empty() { Some(0) } else { digits.parse().ok() };
    let width = width
        .filter(|&width| width <= MAX_WIDTH)
        .with_context(|| format!("a width is at most {MAX_WIDTH}"))?;
    Ok((is_right, if width == 0 { Width::None } else { Width::Fixed(width) }, rest))
}

impl<'a, T> Table<'a, T> {
    fn new(
        prefix: &str,
        columns: impl Iterator<Item = Result<Column<'a, T>>>,
        style: Style,
    ) -> Result<Self> {
        let columns: Vec<_> = columns.take(MAX_COLUMNS + 1).collect::<Result<_>>()?;
        ensure!(columns.len() <= MAX_COLUMNS, "a table has at most {MAX_COLUMNS} columns");
        Ok(Self { prefix: prefix.into(), columns, style })
    }

    /// `--format` of `squeue` and `sinfo`.
    pub fn of_letters(fields: &'a [Field<T>], format: &str) -> Result<Self> {
        let mut parts = format.split('%');
        let prefix = parts.next().unwrap_or_default();
        let column = |part: &str| {
            let (is_right, width, rest) = layout(part)?;
            let mut letters = rest.chars();
            let letter = letters.next().filter(|&letter| letter != ' ');
            let field = fields.iter().find(|field| Some(field.letter) == letter && part != "all");
            let field = field.with_context(|| {
                format!("Invalid format specification: {}", quote(&format!("%{part}")))
            })?;
            Ok(Column { field, width, is_right, suffix: letters.as_str().into() })
        };
        Self::new(prefix, parts.map(column), Style::Plain)
    }

    /// Their `--Format`.
    pub fn of_names(fields: &'a [Field<T>], format: &str) -> Result<Self> {
        let column = |part: &str| {
            let field = named(fields, part.split(':').next().unwrap_or(part))?;
            let (is_right, width, suffix) = match part.split_once(':') {
                Some((_, rest)) => layout(rest)?,
                None => (false, Width::Fixed(LONG_FORMAT_WIDTH), ""),
            };
            Ok(Column { field, width, is_right, suffix: suffix.into() })
        };
        Self::new("", format.split(',').filter(|part| !part.is_empty()).map(column), Style::Plain)
    }

    /// `--format` of the accounting commands, with their options for programs.
    pub fn of_accounting(fields: &'a [Field<T>], format: &str, given: &Given) -> Result<Self> {
        let column = |part: &str| {
            let (name, width) = part.split_once('%').map_or((part, None), |(a, b)| (a, Some(b)));
            let field = named(fields, name)?;
            let width = width
                .map_or(Ok(field.width), str::parse)
                .ok()
                .filter(|it| usize::from(it.unsigned_abs()) <= MAX_WIDTH);
            let width = width
                .with_context(|| format!("{} has no width of up to {MAX_WIDTH}", quote(part)))?;
            let fixed =
                if width == 0 { Width::None } else { Width::Fixed(width.unsigned_abs().into()) };
            Ok(Column { field, width: fixed, is_right: width > 0, suffix: " ".into() })
        };
        let style = given.last_of(&["parsable", "parsable2"]).map_or(Style::Ruled, |(name, _)| {
            Style::Parsable {
                divider: given.get("delimiter").unwrap_or("|").into(),
                at_end_too: name == "parsable",
            }
        });
        Self::new("", format.split([',', ' ']).filter(|part| !part.is_empty()).map(column), style)
    }

    pub fn has(&self, letters: &str) -> bool {
        self.columns.iter().any(|column| letters.contains(column.field.letter))
    }

    pub fn text(&self, rows: &[T], with_titles: bool) -> String {
        let line = |cell: &dyn Fn(&Field<T>) -> String| {
            self.columns.iter().map(|it| cell(it.field)).collect()
        };
        let titles: Vec<String> = line(&|field| field.title.into());
        let rows: Vec<Vec<_>> =
            rows.iter().map(|row| line(&|field| printable(&(field.cell)(row)))).collect();
        let width = |(at, column): (usize, &Column<T>)| match column.width {
            Width::None => None,
            Width::Fixed(width) => Some(width),
            Width::Longest => {
                rows.iter().chain([&titles]).map(|cells| cells[at].chars().count()).max()
            }
        };
        let widths: Vec<_> = self.columns.iter().enumerate().map(width).collect();
        let mut text = String::new();
        if with_titles {
            text += &self.line(&titles, &widths, false);
            if self.style == Style::Ruled {
                let rules: Vec<_> =
                    widths.iter().map(|width| "-".repeat(width.unwrap_or(0))).collect();
                text += &self.line(&rules, &widths, false);
            }
        }
        text.extend(rows.iter().map(|cells| self.line(cells, &widths, self.style == Style::Ruled)));
        text
    }

    fn line(&self, cells: &[String], widths: &[Option<usize>], marks_cuts: bool) -> String {
        if let Style::Parsable { divider, at_end_too } = &self.style {
            return cells.join(divider) + if *at_end_too { divider } else { "" } + "\n";
        }
        let fit = |((cell, width), column): ((&String, &Option<usize>), &Column<T>)| {
            let suffix = &column.suffix;
            match *width {
                None => format!("{cell}{suffix}"),
                Some(width) if marks_cuts && cell.chars().count() > width => {
                    format!("{cell:.0$}+{suffix}", width - 1)
                }
                Some(width) if column.is_right => format!("{cell:>width$.width$}{suffix}"),
                Some(width) => format!("{cell:width$.width$}{suffix}"),
            }
        };
        let cells: String = cells.iter().zip(widths).zip(&self.columns).map(fit).collect();
        format!("{}{cells}\n", self.prefix)
    }

    pub async fn print(&self, rows: &[T], given: &Given) -> Result<()> {
        write(Stream::Stdout, self.text(rows, !given.has("noheader")).as_bytes()).await
    }
}
