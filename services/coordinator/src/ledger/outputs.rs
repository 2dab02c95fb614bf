//! The output of tasks that have no runner, kept in the store under the same cap as a command's log.

use sidework_output::{Chunk, Extent, Medium, Part, Source};
use sidework_proto::{Result, v1::Output};
use sidework_store::{Tx, args};

use super::{Ledger, task_row::TaskRow};

const ROW_BYTES: usize = 64 << 10;
pub const GAP_NOTICE: &str = "the middle of the output was dropped to keep it within output.max_per_task";

pub struct Stored<'a, 't> {
    tx: &'a mut Tx<'t>,
    row: &'a TaskRow,
}

impl Source for Stored<'_, '_> {
    const MEDIUM: Medium = Medium::Text;

    fn extent(&mut self) -> Result<Extent> {
        let output = &self.row.facts.output;
        Ok(Extent { head: output.head, tail_start: output.tail_start, total: output.total })
    }

    fn read(&mut self, offset: u64, max: u64) -> Result<Chunk> {
        let run = self.extent()?.run(offset, max);
        let mut data = Vec::new();
        if !run.is_empty() {
            let sql = "SELECT start, data FROM outputs WHERE task = $1 AND start < $3 \
                       AND start >= (SELECT max(start) FROM outputs WHERE task = $1 AND start <= $2) ORDER BY start";
            for piece in self.tx.query(sql, args![self.row.id(), run.start as i64, run.end as i64])? {
                let skip = run.start.saturating_sub(piece.int(0)? as u64) as usize;
                data.extend(piece.bytes(1)?.get(skip..).unwrap_or_default());
            }
            data.truncate((run.end - run.start) as usize);
        }
        Ok(Chunk { start: run.start, data })
    }
}

impl<'t> Ledger<'_, 't> {
    pub fn output<'a>(&'a mut self, row: &'a TaskRow) -> Stored<'a, 't> {
        Stored { tx: self.tx, row }
    }

    pub fn view_output(&mut self, row: &TaskRow, part: Part, max: usize) -> Result<Output> {
        let mut output = sidework_output::view(&mut self.output(row), part, max)?;
        if output.dropped_bytes > 0 {
            output.notice = GAP_NOTICE.into();
        }
        Ok(output)
    }

    /// The caller saves the row.
    pub fn append_output(&mut self, row: &mut TaskRow, data: &[u8]) -> Result<()> {
        let (id, output, cap) = (&row.task.task_id, &mut row.facts.output, self.settings.output.task_cap());
        for piece in data.chunks(ROW_BYTES.min(cap as usize / 8)) {
            self.tx.execute(
                "INSERT INTO outputs (task, start, data) VALUES ($1, $2, $3)",
                args![id, output.total as i64, piece],
            )?;
            output.total += piece.len() as u64;
        }
        if output.total <= cap {
            return Ok(());
        }
        // The gap runs from one row's start to another's, so whole rows go.
        let boundary = "SELECT coalesce(min(start), $3) FROM outputs WHERE task = $1 AND start >= $2";
        let mut boundary =
            |from: u64| self.tx.int(boundary, args![id, from as i64, output.total as i64]).map(|at| at as u64);
        let head = if output.tail_start == 0 { boundary(cap / 4)? } else { output.head };
        (output.tail_start, output.head) = (boundary(output.total - cap.saturating_sub(head))?.max(head), head);
        let gap = args![id, head as i64, output.tail_start as i64];
        self.tx.execute("DELETE FROM outputs WHERE task = $1 AND start >= $2 AND start < $3", gap).map(drop)
    }
}
