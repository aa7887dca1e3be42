use comfy_table::{CellAlignment, ColumnConstraint, Table, presets};

/// Plain aligned columns, of which those in `numeric` are set to the right. Empty ones are left out.
pub fn table<const N: usize>(
    header: [&str; N],
    numeric: &[usize],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    // Names come from the model, and must not reach a terminal as control characters.
    let printable = |cell: String| cell.replace(char::is_control, "\u{fffd}");
    let rows: Vec<_> = rows.into_iter().map(|row| row.map(printable)).collect();
    table.load_preset(presets::NOTHING).set_header(header).add_rows(&rows);
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        if !rows.is_empty() && rows.iter().all(|row| row[index].is_empty()) {
            column.set_constraint(ColumnConstraint::Hidden);
        }
        column.set_cell_alignment(if numeric.contains(&index) { CellAlignment::Right } else { CellAlignment::Left });
    }
    table.trim_fmt()
}
