//! Rows as a table or as JSON.

use anyhow::Result;
use comfy_table::{Table, presets};
use serde::Serialize;

use crate::client::terminal::{print, printable, printable_json};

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

    pub async fn show<T: Serialize>(self, rows: &[T], columns: &[Column<'_, T>]) -> Result<()> {
        if self.json {
            return print(printable_json(&serde_json::to_string(rows)?)).await;
        }
        let mut table = Table::new();
        table.load_style(presets::NOTHING).set_header(columns.iter().map(|(heading, _)| heading));
        for row in rows {
            let cells = columns.iter().map(|(_, cell)| printable(&cell(row)));
            // No cell is left empty, so that `awk` finds its column.
            table.add_row(cells.map(|cell| if cell.is_empty() { "-".into() } else { cell }));
        }
        for column in table.column_iter_mut() {
            column.set_padding((0, 2));
        }
        print(table.trim_fmt()).await
    }
}
