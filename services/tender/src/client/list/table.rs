//! Rows as a table or as JSON.

use std::io::stdout;

use anyhow::Result;
use comfy_table::{ColumnConstraint, ContentArrangement, Row, Table, Width, presets};
use serde::Serialize;

use crate::client::terminal::{print, printable, printable_json};

const GAP: u16 = 2;
/// A longer cell is cut before any column is left out.
const USUAL_WIDTH: u16 = 24;
const LEAST_WIDTH: u16 = 8;

#[derive(Clone, Copy, clap::Args)]
pub struct Format {
    /// Print one JSON array instead of a table
    #[arg(long)]
    json: bool,
}

/// A heading, and how to fill its cells.
pub type Column<'a, T> = (&'a str, &'a dyn Fn(&T) -> String);

impl Format {
    pub fn is_table(self) -> bool {
        !self.json
    }

    /// A terminal that is too narrow goes without the `spare` columns, in that order. A pipe gets all.
    pub async fn show<T: Serialize>(
        self,
        rows: &[T],
        columns: &[Column<'_, T>],
        spare: &[&str],
    ) -> Result<()> {
        if self.json {
            return print(printable_json(&serde_json::to_string(rows)?)).await;
        }
        let width = terminal_size::terminal_size_of(stdout()).map(|(width, _)| width.0);
        print(table(rows, columns, spare, width)).await
    }
}

fn table<T>(rows: &[T], columns: &[Column<'_, T>], spare: &[&str], width: Option<u16>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(columns.iter().map(|(heading, _)| heading));
    let mut is_empty = vec![!rows.is_empty(); columns.len()];
    for row in rows {
        let cells: Vec<_> = columns.iter().map(|(_, cell)| printable(&cell(row))).collect();
        is_empty.iter_mut().zip(&cells).for_each(|(is_empty, cell)| *is_empty &= cell.is_empty());
        // No cell is left empty, so that `awk` finds its column.
        let mut row =
            Row::from(cells.into_iter().map(|it| if it.is_empty() { "-".into() } else { it }));
        row.max_height(1);
        table.add_row(row);
    }
    let mut widths = table.column_max_content_widths();
    if let Some(room) = width {
        let place = |name: &&str| columns.iter().position(|(heading, _)| heading == name);
        let empty = (0..columns.len()).filter(|&at| is_empty[at]);
        narrow(&mut widths, room, empty.chain(spare.iter().filter_map(place)));
    }
    table.set_content_arrangement(ContentArrangement::Disabled).set_truncation_indicator("…");
    for (column, width) in table.column_iter_mut().zip(widths) {
        // Text is cut at a letter, and not after a word.
        column.set_padding((0, GAP)).set_delimiter('\0').set_constraint(match width {
            0 => ColumnConstraint::Hidden,
            _ => ColumnConstraint::Absolute(Width::Fixed(width.saturating_add(GAP))),
        });
    }
    table.trim_fmt()
}

/// A column that is left out gets the width 0.
fn narrow(widths: &mut [u16], room: u16, spare: impl Iterator<Item = usize>) {
    let fits = |widths: &[u16], most: u16| {
        let shown = widths.iter().filter(|&&width| width > 0);
        shown.map(|&width| u32::from(width.min(most) + GAP)).sum::<u32>() <= u32::from(room + GAP)
    };
    for column in spare {
        if !fits(widths, USUAL_WIDTH) {
            widths[column] = 0;
        }
    }
    let most = (LEAST_WIDTH..=room).rev().find(|&most| fits(widths, most)).unwrap_or(LEAST_WIDTH);
    widths.iter_mut().for_each(|width| *width = most.min(*width));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_narrow_terminal_loses_empty_columns_then_spare_ones_and_the_ends_of_long_cells() {
        let columns: &[Column<&str>] = &[
            ("ID", &|_| "1".into()),
            ("NOTE", &|_| String::new()),
            ("NAME", &|name| name.to_string()),
            ("SPARE", &|_| "x".into()),
        ];
        let long = "a name of many words that goes on and on";
        let shown = |width| table(&[long], columns, &["SPARE"], width);
        assert_eq!(shown(None).lines().nth(1), Some(format!("1   -     {long}  x").as_str()));
        assert_eq!(shown(Some(36)).lines().nth(1), Some("1   a name of many words tha…  x"));
        assert_eq!(shown(Some(20)), "ID  NAME\n1   a name of many …");
    }
}
