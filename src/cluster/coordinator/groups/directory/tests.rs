use super::*;
use crate::cluster::coordinator::state::REGROUP_TIME;
use crate::error::ErrorKind;
use crate::rank::SizeRange;

type Applied = (TicketGuard, FormationReceiver);

/// A rank of release 0.1.0 announces no version.
const OLD: u32 = 0;
const NEW: u32 = 7;

fn directory() -> GroupDirectory {
    GroupDirectory::new(Duration::from_secs(5), Instant::now())
}

fn apply(
    groups: &GroupDirectory,
    link_version: u32,
    world_size: usize,
    kind: pool::Application,
) -> Result<Applied> {
    let endpoint = pool::Endpoint { link_version, release: "0.7.0".into(), ..Default::default() };
    let join_request = JoinRequest {
        group: "g".into(),
        world_size,
        rank: None,
        sizes: SizeRange::decode(kind.min_size, kind.max_size),
        process: "p".into(),
        timeout: Duration::MAX,
    };
    groups.apply(&pool::Application { endpoint: Some(endpoint), ..kind }, join_request)
}

fn founder(groups: &GroupDirectory, link_version: u32, world_size: usize) -> Result<Applied> {
    apply(groups, link_version, world_size, pool::Application::default())
}

fn newcomer(groups: &GroupDirectory, link_version: u32) -> Result<Applied> {
    apply(groups, link_version, 1, pool::Application { is_newcomer: true, ..Default::default() })
}

fn newcomer_count(groups: &GroupDirectory) -> u32 {
    groups.news(&pool::CountNewcomersRequest { group: "g".into(), place: None }).unwrap().count
}

/// The only member of an epoch that an earlier coordinator formed.
fn survivor(groups: &GroupDirectory, link_version: u32, min_size: u32) -> Applied {
    let id = Id::LEAST.to_string();
    let claim =
        pool::Claim { lineage: id.clone(), epoch_id: id, world_size: 1, min_size, ..Default::default() };
    apply(groups, link_version, 1, pool::Application { claim: Some(claim), ..Default::default() }).unwrap()
}

#[track_caller]
fn assert_names_both_releases<T>(outcome: Result<T>, kind: ErrorKind) {
    let Err(error) = outcome else { panic!("it was not refused") };
    let message = error.to_string();
    assert_eq!(error.kind(), kind);
    assert!(message.contains("crossrep 0.1.0") && message.contains("crossrep 0.7.0"), "{message}");
}

#[test]
fn a_repeat_takes_the_place_of_its_earlier_try_and_gets_the_answer_that_it_missed() {
    let groups = directory();
    let request_id = Id::random().to_string();
    let repeat =
        || apply(&groups, NEW, 2, pool::Application { request_id: request_id.clone(), ..Default::default() });
    let (_stale, mut never_answered) = repeat().unwrap();
    let (broken, mut missed) = repeat().unwrap();
    assert!(never_answered.try_recv().is_err() && missed.try_recv().is_err());
    let _other = founder(&groups, NEW, 2).unwrap();
    drop(broken);
    let (_guard, mut formation) = repeat().unwrap();
    assert_eq!(formation.try_recv().unwrap(), missed.try_recv().unwrap());
    assert_eq!(Vec::from_iter(groups.describe().iter().map(|group| group.members.len())), [2]);
}

#[test]
fn founders_of_two_link_versions_are_both_told() {
    for (first, second) in [(OLD, NEW), (NEW, OLD)] {
        let groups = directory();
        let (waiting, _formation) = founder(&groups, first, 2).unwrap();
        assert_eq!(groups.release_to_match("g", false).unwrap().link_version, first.max(2));
        assert_names_both_releases(founder(&groups, second, 2), ErrorKind::FailedPrecondition);
        assert_names_both_releases(waiting.time_out(), ErrorKind::Timeout);
    }
}

#[test]
fn a_job_can_start_again_on_another_release_while_its_last_run_leaves() {
    let groups = directory();
    let [leaving, _staying] = [(); 2].map(|()| founder(&groups, OLD, 2).unwrap());
    drop(leaving);
    assert_eq!(groups.release_to_match("g", false), None);
    founder(&groups, NEW, 2).unwrap();
}

#[test]
fn a_newcomer_of_another_link_version_is_refused_whenever_it_comes() {
    let groups = directory();
    let (_guard, mut early) = newcomer(&groups, NEW).unwrap();
    let _member = founder(&groups, OLD, 1).unwrap();
    assert_names_both_releases(early.try_recv().unwrap(), ErrorKind::FailedPrecondition);
    assert_names_both_releases(newcomer(&groups, NEW), ErrorKind::FailedPrecondition);
    let _welcome = newcomer(&groups, OLD).unwrap();
    assert_eq!(newcomer_count(&groups), 1);
}

#[test]
fn survivors_re_form_only_with_newcomers_of_their_link_version() {
    let groups = directory();
    let (_guard, mut early) = newcomer(&groups, NEW).unwrap();
    let (_guard, mut formation) = survivor(&groups, OLD, 2);
    assert_names_both_releases(early.try_recv().unwrap(), ErrorKind::FailedPrecondition);
    assert_names_both_releases(newcomer(&groups, NEW), ErrorKind::FailedPrecondition);
    assert!(formation.try_recv().is_err());
    let _welcome = newcomer(&groups, OLD).unwrap();
    let roster = pool::Roster::decode(formation.try_recv().unwrap().unwrap().roster).unwrap();
    assert_eq!(roster.endpoints.len(), 2);
}

/// A member of an elastic group of two or three, whose wait has been looked at once.
fn elastic(groups: &GroupDirectory, was_spare: bool) -> Applied {
    let kind =
        pool::Application { is_newcomer: true, min_size: 2, max_size: 3, was_spare, ..Default::default() };
    let applied = apply(groups, NEW, 1, kind).unwrap();
    applied.0.review(std::time::Instant::now());
    applied
}

fn history((_, formation): &mut Applied) -> Option<pool::History> {
    pool::Roster::decode(formation.try_recv().ok()?.unwrap().roster).unwrap().history
}

fn report_job((guard, _): &Applied, state: pool::JobState) {
    guard.report_activity(pool::Activity { job: state.into(), ..Default::default() });
}

#[test]
fn an_elastic_group_is_founded_once_and_later_members_are_newcomers() {
    let groups = directory();
    let mut first = elastic(&groups, false);
    assert_eq!(history(&mut first), None);
    let _second = elastic(&groups, false);
    assert_eq!(history(&mut first).map(|it| (it.epoch, it.follows_lost_job)), Some((0, false)));
    let mut late = [elastic(&groups, false), elastic(&groups, false)];
    assert_eq!((late.each_mut().map(history), newcomer_count(&groups)), ([None, None], 2));
}

#[test]
fn a_founder_that_times_out_is_told_how_many_were_there() {
    let error = elastic(&directory(), false).0.time_out().unwrap_err();
    assert_eq!(error.to_string(), "timed out with 1 member present, and it needs 2");
}

#[test]
fn the_next_founders_wait_for_members_that_may_come_back_and_are_told_of_a_lost_job() {
    use pool::JobState::{Abandoned, Finished, Running, Unspecified};

    for (last_word, is_lost) in [(Running, true), (Abandoned, false), (Finished, false), (Unspecified, false)]
    {
        let groups = directory();
        let members = [elastic(&groups, false), elastic(&groups, false)];
        report_job(&members[0], last_word);
        drop(members);
        let mut next = [(); 4].map(|()| elastic(&groups, false));
        assert_eq!(history(&mut next[0]), None);
        next[0].0.review(std::time::Instant::now() + REGROUP_TIME);
        let told = next.each_mut().map(|it| history(it).map(|history| history.follows_lost_job));
        assert_eq!(told, [Some(is_lost), Some(is_lost), Some(is_lost), None]);
        assert!(next[3].0.review(std::time::Instant::now()), "the fourth is a spare");
    }
}

#[test]
fn spares_never_start_a_job_afresh() {
    let groups = directory();
    let members = [elastic(&groups, false), elastic(&groups, false)];
    let mut waiting = elastic(&groups, false);
    report_job(&members[0], pool::JobState::Finished);
    drop(members);
    let mut between_two_tries = elastic(&groups, true);
    for (_, formation) in [&mut waiting, &mut between_two_tries] {
        assert_eq!(formation.try_recv().unwrap().unwrap_err().kind(), ErrorKind::Expelled);
    }

    let restarted = directory();
    let mut spares = [elastic(&restarted, true), elastic(&restarted, false)];
    assert!(history(&mut spares[1]).unwrap().follows_lost_job);
}
