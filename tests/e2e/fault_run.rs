//! A seeded run of commands under random kills, and the checker that reads its history.
//! `SIDEWORK_TEST_SEED` and `SIDEWORK_TEST_KILLS` make a different or a longer one.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
};

use sidework_client::{Client, Target};

use crate::prelude::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Plan {
    InFront,
    Behind,
    Stopped,
    TimedOut,
}

/// What became of one accepted start.
#[derive(Clone, Debug)]
struct Record {
    number: u32,
    plan: Plan,
    task: Task,
    runs: usize,
    output: String,
    /// In a reply or by a notification.
    told: usize,
}

fn expected_output(number: u32) -> String {
    (number..=number + 300).map(|line| format!("{line}\n")).collect()
}

fn check(record: &Record) -> Result<(), &'static str> {
    let (status, code) = (record.task.status(), record.task.process().unwrap().exit_code);
    let finishes = matches!(record.plan, Plan::InFront | Plan::Behind);
    let expected = match record.plan {
        Plan::Stopped => TaskStatus::Killed,
        Plan::TimedOut => TaskStatus::TimedOut,
        _ if record.number.is_multiple_of(7) => TaskStatus::Completed,
        _ => TaskStatus::Failed,
    };
    let faults = [
        (record.runs > 1, "it ran twice"),
        (finishes && record.runs == 0, "it never ran"),
        (status != expected || (finishes && code != Some((record.number % 7) as i32)), "its ending is untrue"),
        (
            !expected_output(record.number).starts_with(&record.output)
                || (finishes && record.output != expected_output(record.number)),
            "its output is not whole",
        ),
        (record.told != 1, "it was not told exactly once"),
    ];
    faults.into_iter().find(|(found, _)| *found).map_or(Ok(()), |(_, fault)| Err(fault))
}

async fn carry_out(client: &Client, number: u32, plan: Plan) -> Task {
    let ending = if matches!(plan, Plan::InFront | Plan::Behind) {
        format!("exit {}", number % 7)
    } else {
        "setsid sleep 120 & wait".into()
    };
    let command = format!(
        "echo {number} >> runs; seq {number} {}; sleep 0.0{}; seq {} {}; {ending}",
        number + 150,
        number % 5,
        number + 151,
        number + 300
    );
    let timeout = millis(if plan == Plan::TimedOut { 60 } else { 0 });
    let started = client
        .start(StartTaskRequest { run_in_background: Some(plan != Plan::InFront), timeout, ..shell(&command) })
        .await;
    let task = started.unwrap().task.unwrap();
    if plan == Plan::Stopped {
        sidework_client::call!(
            client.tasks.stop_task(StopTaskRequest { task_id: task.task_id.clone(), ..Default::default() })
        )
        .await
        .unwrap();
    }
    client
        .wait(WaitForRequest { task_ids: vec![task.task_id.clone()], peek: true, ..Default::default() })
        .await
        .unwrap();
    task
}

#[tokio::test]
async fn every_promise_holds_through_random_kills() {
    let setting = |name, default| std::env::var(name).map_or(default, |value| value.parse().unwrap());
    let (seed, kills) = (setting("SIDEWORK_TEST_SEED", 1), setting("SIDEWORK_TEST_KILLS", 25));
    let mut server = Server::with("[tasks]\nkill_grace = '200ms'").await;
    // The socket keeps its name when the launcher is replaced.
    let client = Client::connect(&Target::Local(server.state.clone())).await.unwrap();
    let (next, over, accepted) = (Cell::new(0), Cell::new(false), RefCell::new(Vec::new()));
    let host = async |lane: u64| {
        let mut random = fastrand::Rng::with_seed(seed * 100 + lane);
        while !over.get() {
            let (number, plan) = (
                next.replace(next.get() + 1),
                [Plan::InFront, Plan::Behind, Plan::Stopped, Plan::TimedOut][random.usize(..4)],
            );
            let task = carry_out(&client, number, plan).await;
            accepted.borrow_mut().push((number, plan, task));
        }
    };
    let killer = async {
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..kills {
            let target = next.get() + random.u32(1..6);
            eventually(async || next.get(), |started| *started >= target).await;
            tokio::time::sleep(Duration::from_micros(random.u64(..10_000))).await;
            match random.choice(["coordinator", "runner", "both", "all"]).unwrap() {
                "all" => server.restart().await,
                "both" => drop(join_all(["coordinator", "runner"].map(|service| server.kill(service))).await),
                service => server.kill(service).await,
            }
        }
        over.set(true);
    };
    tokio::join!(join_all((0..6).map(host)), killer);

    let mut told: HashMap<String, usize> = HashMap::new();
    while let ids @ [_, ..] = &server.notified().await[..] {
        ids.iter().for_each(|id| *told.entry(id.clone()).or_default() += 1);
        rpc!(server, sessions.ack_notifications, AckNotificationsRequest { ids: ids.into() }).await.unwrap();
    }
    let mut runs: HashMap<u32, usize> = HashMap::new();
    server.read("runs").lines().for_each(|number| *runs.entry(number.parse().unwrap()).or_default() += 1);
    let mut history = Vec::new();
    for (number, plan, reply) in accepted.into_inner() {
        let task = server.get(&reply.task_id).await;
        let notified = told.remove(&format!("task:{}:{}", task.task_id, task.status().word())).unwrap_or(0);
        let output = String::from_utf8(server.raw(&task.task_id).await).unwrap();
        let record = Record {
            number,
            plan,
            task,
            runs: runs.remove(&number).unwrap_or(0),
            output,
            told: notified + usize::from(plan == Plan::InFront && !reply.is_running()),
        };
        assert_eq!(check(&record), Ok(()), "seed {seed}: {record:?}");
        history.push(record);
    }
    assert!(
        told.is_empty() && runs.is_empty() && server.strays().is_empty(),
        "{told:?} {runs:?} {:?}",
        server.strays()
    );
    println!("{} commands through {kills} kills", history.len());

    let good = history.iter().find(|record| record.plan == Plan::Behind).unwrap();
    let planted = [
        Record { runs: 2, ..good.clone() },
        Record { runs: 0, ..good.clone() },
        Record { task: Task { status: TaskStatus::Lost.into(), ..good.task.clone() }, ..good.clone() },
        Record { output: good.output[..20].into(), ..good.clone() },
        Record { told: 0, ..good.clone() },
        Record { told: 2, ..good.clone() },
    ];
    assert!(planted.iter().all(|record| check(record).is_err()), "the checker must catch a fault of each sort");
}
