//! Which runner a session's commands and files are on.

use std::{collections::HashMap, sync::Arc};

use sidework_proto::{
    Result, fail, time,
    v1::{Runner, RunnerState},
};
use sidework_store::args;

use super::{
    Ledger,
    runners::RunnerRow,
    sessions::{SessionKey, SessionRow},
};
use crate::runners::{Link, unreachable};

impl RunnerRow {
    pub fn has_labels(&self, session: &SessionRow) -> bool {
        session.session.runner_labels.iter().all(|(key, value)| self.hello.labels.get(key) == Some(value))
    }

    fn takes(&self, session: &SessionRow) -> bool {
        !self.draining && !self.lost && self.has_labels(session)
    }
}

impl Ledger<'_, '_> {
    /// For a session that is closed: lets go of a runner that would not be given it now.
    pub fn leave_unfit_runner(&mut self, session: &mut SessionRow) -> Result<()> {
        if !self.peek_runner(&session.session.runner_id)?.is_some_and(|runner| runner.takes(session)) {
            session.session.runner_id.clear();
        }
        Ok(())
    }

    /// The session's own runner, or else those that could take it, least loaded first. Never empty.
    pub fn runners_for(&mut self, key: &SessionKey, session: &SessionRow) -> Result<Vec<Arc<Link>>> {
        let (runners, own) = (&self.coordinator.runners, &session.session.runner_id);
        if let Some(link) = runners.link(own) {
            return Ok(vec![link]);
        }
        match self.peek_runner(own)? {
            Some(runner) if runner.lost => fail!(
                NoRunner,
                "the session's workspace is on {own}, which is lost; bring that runner back, or close the session to have it placed anew"
            ),
            Some(_) => return Err(unreachable(own)),
            None => {}
        }
        // Asked first, or the first runner could join between the two reads and count as unfit.
        let any_has_joined = self.tx.first("SELECT id FROM runners LIMIT 1", &[])?.is_some();
        let mut fit = self.list_runners(key.tenant())?;
        fit.retain(|runner| runner.takes(session));
        if fit.is_empty() && any_has_joined {
            let labels = Some(&session.session.runner_labels).filter(|labels| !labels.is_empty());
            fail!(
                NoRunner,
                "no runner takes new sessions of the tenant {}{}; start one with that runner.tenant, or see `sidework runners`",
                key.tenant(),
                labels.map(|labels| format!(" with the labels {labels:?}")).unwrap_or_default()
            );
        }
        if fit.len() > 1 {
            let load = |runner: Runner| {
                (runner.runner_id, f64::from(runner.commands + runner.sessions) / f64::from(runner.capacity))
            };
            let loads: HashMap<_, _> = self.describe_runners(&fit)?.into_iter().map(load).collect();
            fit.sort_by(|a, b| loads[a.id()].total_cmp(&loads[b.id()]));
        }
        let links: Vec<_> = fit.iter().filter_map(|runner| runners.link(runner.id())).collect();
        if links.is_empty() { Err(crate::peers::unreachable("runner")) } else { Ok(links) }
    }

    /// The runner of a session that is stored and locked, which is chosen now if it has none.
    pub fn place(&mut self, key: &SessionKey, session: &SessionRow) -> Result<Arc<Link>> {
        let link = self.runners_for(key, session)?.remove(0);
        if link.id() != session.session.runner_id {
            self.bind(key, link.id())?;
        }
        Ok(link)
    }

    pub fn bind(&mut self, key: &SessionKey, runner_id: &str) -> Result<()> {
        self.tx.execute("UPDATE sessions SET runner = $2 WHERE id = $1", args![key.as_str(), runner_id]).map(drop)
    }

    pub fn describe_runners(&mut self, rows: &[RunnerRow]) -> Result<Vec<Runner>> {
        let mut counts = [HashMap::new(), HashMap::new()];
        let sources = ["tasks WHERE shelf = 0 AND tenant = $1", "sessions WHERE open_in = $1"];
        for tenant in rows.iter().map(|row| &row.hello.tenant).collect::<std::collections::HashSet<_>>() {
            for (counts, source) in counts.iter_mut().zip(sources) {
                let sql = format!("SELECT runner, count(*) FROM {source} AND runner <> '' GROUP BY runner");
                for row in self.tx.query(&sql, args![tenant])? {
                    counts.insert(row.text(0)?, row.int(1)? as i32);
                }
            }
        }
        let describe = |row: &RunnerRow| {
            let [commands, sessions] = counts.each_ref().map(|counts| counts.get(row.id()).copied().unwrap_or(0));
            let state = match self.coordinator.runners.link(row.id()) {
                _ if row.lost => RunnerState::Lost,
                Some(_) => RunnerState::Connected,
                None => RunnerState::Unreachable,
            };
            Runner {
                runner_id: row.id().into(),
                tenant: row.hello.tenant.clone(),
                state: state.into(),
                draining: row.draining,
                labels: row.hello.labels.clone(),
                capacity: row.hello.capacity,
                commands,
                sessions,
                address: row.address.clone(),
                away_since: row.away_since.map(time::timestamp),
            }
        };
        Ok(rows.iter().map(describe).collect())
    }
}
