//! The runners that have joined: who is away, who is lost, and what a lost one must kill if it returns.

use prost::Message;
use sidework_proto::{
    Result, fail,
    runner::{Hello, SuperviseRequest},
    time::Millis,
    v1::Output,
};
use sidework_settings::LOCAL_TENANT;
use sidework_store::{Param, args};

use super::{Ledger, commands::kill_order, decode, task_row::TaskRow};
use crate::{
    lifecycle::{Event, Report},
    replicas::News,
};

/// Only add fields, with new tags.
#[derive(Clone, PartialEq, prost::Message)]
pub struct RunnerRow {
    #[prost(message, required, tag = "1")]
    pub hello: Hello,
    /// Empty for one that joined on a socket.
    #[prost(string, tag = "2")]
    pub address: String,
    /// For such a one: the only coordinator that can reach it.
    #[prost(string, tag = "3")]
    pub home: String,
    #[prost(bool, tag = "4")]
    pub draining: bool,
    #[prost(int64, optional, tag = "5")]
    pub away_since: Option<Millis>,
    #[prost(bool, tag = "6")]
    pub lost: bool,
}

impl RunnerRow {
    pub fn id(&self) -> &str {
        &self.hello.runner_id
    }
}

impl Ledger<'_, '_> {
    fn runners_where(&mut self, condition: &str, params: &[Param]) -> Result<Vec<RunnerRow>> {
        let rows = self.tx.query(&format!("SELECT body FROM runners WHERE {condition} ORDER BY id"), params)?;
        rows.iter().map(|row| decode(row.bytes(0)?)).collect()
    }

    /// Of every tenant, if `tenant` is empty.
    pub fn list_runners(&mut self, tenant: &str) -> Result<Vec<RunnerRow>> {
        self.runners_where("$1 = '' OR tenant = $1", args![tenant])
    }

    pub fn peek_runner(&mut self, id: &str) -> Result<Option<RunnerRow>> {
        Ok(self.runners_where("id = $1", args![id])?.pop())
    }

    /// Locks it, which is never done before a session.
    pub fn find_runner(&mut self, id: &str) -> Result<Option<RunnerRow>> {
        self.tx.lock(&format!("runner {id}"))?;
        self.peek_runner(id)
    }

    /// Lost or removed, so that nothing should wait for it.
    pub fn runner_is_gone(&mut self, id: &str) -> Result<bool> {
        Ok(self.peek_runner(id)?.is_none_or(|row| row.lost))
    }

    pub fn save_runner(&mut self, row: &RunnerRow) -> Result<()> {
        let wake_at = row.away_since.map(|since| since + self.settings.cluster.runner_lost_after.millis());
        let sql = "INSERT INTO runners (id, tenant, wake_at, body) VALUES ($1, $2, $3, $4) \
                   ON CONFLICT (id) DO UPDATE SET wake_at = $3, body = $4";
        self.tx.execute(sql, args![row.id(), &row.hello.tenant, wake_at, &row.encode_to_vec()])?;
        self.set_alarm(wake_at);
        self.roster_changed();
        Ok(())
    }

    fn roster_changed(&mut self) {
        self.announce(|hub| hub.roster.notify_one());
        self.tell_replicas(|| News::Runners);
    }

    pub fn join(&mut self, hello: Hello, address: String) -> Result<()> {
        let known = self.find_runner(&hello.runner_id)?;
        if known.as_ref().is_some_and(|known| known.hello.tenant != hello.tenant) {
            fail!(NotPermitted, "{} holds another tenant's logs; give this runner a new state folder", hello.runner_id);
        }
        let home = if address.is_empty() { self.coordinator.replica.home.clone() } else { String::new() };
        if known.is_none() && address.is_empty() && hello.tenant == LOCAL_TENANT {
            // The runner beside this coordinator inherits from its predecessor there, and from the first format.
            let former = self.list_runners(LOCAL_TENANT)?.into_iter().find(|row| row.home == home);
            let former = former.as_ref().map(RunnerRow::id);
            for table in ["sessions", "tasks"] {
                let sql = format!("UPDATE {table} SET runner = $1 WHERE runner IS NULL OR runner = $2");
                self.tx.execute(&sql, args![&hello.runner_id, former])?;
            }
            self.tx.execute("DELETE FROM runners WHERE id = $1", args![former])?;
        }
        // One that can join but not be reached stays away.
        let known = known.unwrap_or_default();
        let away_since = known.away_since.filter(|_| !known.lost);
        self.save_runner(&RunnerRow { hello, address, home, draining: known.draining, away_since, lost: false })
    }

    /// Stores that this replica has reached a runner, or has not. One that has outvotes the rest.
    pub fn note_presence(&mut self, id: &str) -> Result<()> {
        let Some(mut row) = self.find_runner(id)?.filter(|row| !row.lost) else { return Ok(()) };
        let away = self.coordinator.runners.link(id).is_none();
        if away == row.away_since.is_some() {
            return Ok(());
        }
        row.away_since = away.then_some(self.now);
        self.save_runner(&row)
    }

    /// Marks a runner that has been away too long as lost. Returns the commands that must now be given up.
    pub fn tick_runner(&mut self, id: &str, retry: Millis) -> Result<Vec<TaskRow>> {
        let Some((mut row, Some(since))) = self.find_runner(id)?.map(|row| (row.clone(), row.away_since)) else {
            return Ok(Vec::new());
        };
        let since = since.max(self.coordinator.hub.steady_since(self.now));
        let left = since + self.settings.cluster.runner_lost_after.millis() - self.now;
        if !row.lost && self.coordinator.runners.link(id).is_some() {
            return self.note_presence(id).map(|()| Vec::new());
        } else if !row.lost && left > 0 {
            return self.snooze("runners", id, left).map(|()| Vec::new());
        } else if !std::mem::replace(&mut row.lost, true) {
            tracing::warn!(runner_id = id, "a runner has stayed away too long, so its tasks are lost");
            self.save_runner(&row)?;
        }
        let (commands, forget_in) =
            (self.commands_on(id)?, row.away_since.unwrap_or(0) + self.settings.tasks.retention.millis() - self.now);
        match (commands.is_empty(), forget_in) {
            (true, ..=0) => self.forget_runner(id)?,
            (true, _) => self.snooze("runners", id, forget_in)?,
            (false, _) => self.snooze("runners", id, retry)?,
        }
        Ok(commands)
    }

    pub fn forget_runner(&mut self, id: &str) -> Result<()> {
        if self.tx.execute("DELETE FROM runners WHERE id = $1", args![id])? > 0 {
            self.tx.execute("UPDATE sessions SET runner = '' WHERE runner = $1", args![id])?;
            self.roster_changed();
        }
        Ok(())
    }

    /// Ends a command whose runner is lost, unless that has just come back.
    pub fn give_up(&mut self, task_id: &str) -> Result<()> {
        let Some(mut row) = self.find_task(task_id)?.filter(|row| row.life.is_active()) else { return Ok(()) };
        if self.find_runner(&row.runner)?.is_some_and(|runner| !runner.lost) {
            return Ok(());
        }
        self.condemn(&row.runner, task_id)?;
        let reason = format!(
            "its runner {} was removed or stayed away too long, so the command may still be running there; it is killed if that runner returns",
            row.runner
        );
        row.view = Some(Output { notice: "the output is on the lost runner".into(), ..Output::default() });
        self.apply_and_save(row, Event::Reported { report: Report::Gone(reason), leftovers: false }).map(drop)
    }

    fn commands_on(&mut self, id: &str) -> Result<Vec<TaskRow>> {
        let rows = self.tasks_where("shelf = 0 AND (runner = $1 OR runner IS NULL)", args![id])?;
        Ok(rows.into_iter().filter(|row| row.runner == id).collect())
    }

    /// All that is wanted of a runner.
    pub fn orders_for(&mut self, id: &str) -> Result<Vec<SuperviseRequest>> {
        let mut orders: Vec<_> = self.commands_on(id)?.iter().map(TaskRow::order).collect();
        for row in self.tx.query("SELECT task FROM condemned WHERE runner = $1", args![id])? {
            orders.push(kill_order(row.text(0)?));
        }
        Ok(orders)
    }
}
