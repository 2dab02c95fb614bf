use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

const DEADLINE: Millis = 100;
const GRACE: Millis = 50;

fn started(mode: Mode) -> Life {
    Life { phase: Phase::Running, mode, deadline: Some(DEADLINE), stop: None }
}

fn stop(quiet: bool, grace: Millis) -> Event {
    Event::Stop { cause: Cause { by: Actor::Host, reason: "why".into(), quiet }, grace }
}

fn reported(report: Report) -> Event {
    Event::Reported { report, leftovers: false }
}

fn tick() -> Event {
    Event::Tick { grace: GRACE }
}

fn after(events: Vec<(Millis, Event)>) -> Life {
    let life = started(Mode::Background(Why::Requested));
    events.into_iter().fold(life, |life, (now, event)| life.step(event, now).step(Event::Drained, now))
}

#[test]
fn every_race_has_one_answer() {
    use {Report::*, Status::*};
    let failure = || Report::Failed("boom".into());
    let races = [
        (vec![(1, reported(Succeeded))], Completed, ""),
        (vec![(1, reported(failure()))], Status::Failed, "boom"),
        (vec![(1, reported(Gone("rebooted".into())))], Lost, "rebooted"),
        (vec![(1, reported(Succeeded)), (2, stop(false, GRACE)), (200, tick())], Completed, ""),
        (vec![(1, stop(false, GRACE)), (2, reported(Stopped))], Killed, "why"),
        (vec![(100, tick()), (101, reported(Stopped))], TimedOut, ""),
        (vec![(90, stop(false, GRACE)), (100, tick()), (101, reported(Stopped))], Killed, "why"),
        (vec![(100, tick()), (101, stop(false, GRACE)), (102, reported(Stopped))], TimedOut, ""),
        (vec![(1, stop(false, GRACE)), (2, reported(Succeeded))], Completed, ""),
        (vec![(100, tick()), (101, reported(failure()))], Status::Failed, "boom"),
    ];
    for (events, status, reason) in races {
        let life = after(events.clone());
        let ending = life.ending().unwrap();
        assert_eq!((ending.status, ending.cause.reason.as_str()), (status, reason), "{events:?}");
    }
}

#[test]
fn a_close_silences_only_the_endings_that_it_causes() {
    let close =
        || Event::Stop { cause: Cause { by: Actor::SessionClose, reason: String::new(), quiet: true }, grace: GRACE };
    assert!(!after(vec![(1, close()), (2, reported(Report::Stopped))]).owes_notification());
    assert!(after(vec![(1, close()), (2, reported(Report::Succeeded))]).owes_notification());
    assert!(after(vec![(100, tick()), (101, close()), (102, reported(Report::Stopped))]).owes_notification());
}

#[test]
fn the_grace_runs_from_the_first_stop_and_can_only_be_shortened() {
    let force_at = |events| after(events).stop.unwrap().force_at;
    assert_eq!(force_at(vec![(1, stop(false, GRACE)), (40, stop(false, GRACE)), (50, tick())]), Some(51));
    assert_eq!(force_at(vec![(1, stop(false, GRACE)), (51, tick())]), None);
    assert_eq!(force_at(vec![(1, stop(false, GRACE)), (2, stop(false, 0))]), None);
}

#[test]
fn an_ending_whose_caller_has_gone_is_notified_unless_the_caller_returns() {
    let life = started(Mode::Foreground { detach_at: None, caller_due: None });
    let held =
        life.step(Event::CallerLeft { patience: 10 }, 0).step(reported(Report::Succeeded), 1).step(Event::Drained, 1);
    assert!(!held.clone().step(tick(), 9).owes_notification());
    assert!(held.clone().step(tick(), 10).owes_notification());
    assert!(!held.step(Event::CallerBack, 9).step(tick(), 10).owes_notification());
}

fn any_event() -> impl Strategy<Value = Event> {
    let reports = vec![Report::Succeeded, Report::Failed("x".into()), Report::Stopped, Report::Gone("y".into())];
    prop_oneof![
        (any::<bool>(), 0..GRACE).prop_map(|(quiet, grace)| stop(quiet, grace)),
        (prop::sample::select(reports), any::<bool>())
            .prop_map(|(report, leftovers)| Event::Reported { report, leftovers }),
        prop::sample::select(vec![
            Event::Drained,
            Event::Detach,
            Event::CallerLeft { patience: 20 },
            Event::CallerBack
        ]),
        Just(tick()),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_promises_hold_in_any_order(events in prop::collection::vec((0..30i64, any_event()), 0..20)) {
        let mut life = started(Mode::Foreground { detach_at: Some(60), caller_due: None });
        let mut now = 0;
        for (pause, event) in events {
            now += pause;
            // Going through JSON at each step is a restart at each step.
            let before: Life = serde_json::from_str(&serde_json::to_string(&life).unwrap()).unwrap();
            life = before.clone().step(event.clone(), now);
            prop_assert!(before.ending().is_none_or(|first| life.ending() == Some(first)), "the first ending stands");
            prop_assert!(life.owes_notification() || !before.owes_notification(), "told once");
            prop_assert!(before.is_active() || !life.is_active(), "nothing comes back");
            let stopped = life.ending().is_some_and(|ending| matches!(ending.status, Status::Killed | Status::TimedOut));
            prop_assert!(!(stopped && life.is_active()), "stopped means gone");
            prop_assert_eq!(&life.clone().step(event, now), &life, "a repeated event changes nothing");
            let ticked = life.clone().step(tick(), now);
            prop_assert_eq!(ticked != life, life.wake_at().is_some_and(|at| at <= now), "woken exactly when there is work");
            prop_assert!(ticked.wake_at().is_none_or(|at| at > now), "one tick does all that is due");
        }
    }
}
