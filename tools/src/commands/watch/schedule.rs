//! When to try a proof that a pair lacks. Time is counted in the watcher's looks.

use std::collections::VecDeque;

use super::survey::Need;

/// The wait after an attempt doubles from the first to the last: 10 s to an hour by default.
const FIRST_WAIT: u64 = 5;
const LAST_WAIT: u64 = 1800;
/// However often the devices change, at most this many attempts begin in any `WINDOW`.
const BURST: usize = 10;
const WINDOW: u64 = 300;

#[derive(Default)]
pub struct Schedule {
    /// At the last look, if a proof was lacking then.
    circumstances: Option<u64>,
    due: u64,
    wait: u64,
    /// The circumstances of the last attempt, if it passed.
    passed_in: Option<u64>,
    beginnings: VecDeque<u64>,
}

impl Schedule {
    /// Takes in one look, and says whether to begin an attempt.
    pub fn is_due(&mut self, now: u64, need: Option<Need>) -> bool {
        let circumstances = need.map(|need| need.circumstances);
        if circumstances != self.circumstances {
            // Changes come in runs, as when an array is assembled: wait for two looks that agree.
            (self.circumstances, self.due, self.wait) = (circumstances, now + 1, FIRST_WAIT);
        }
        let Some(need) = need else {
            return false;
        };
        // That proof allowed reads only, and so would another.
        let is_final = need.writes_only && self.passed_in == circumstances;
        self.beginnings.retain(|began| now < began + WINDOW);
        !is_final && now >= self.due && self.beginnings.len() < BURST
    }

    pub fn began(&mut self, now: u64) {
        self.beginnings.push_back(now);
    }

    /// Even a pass is followed by a wait, in case its verdict lapses before the next look.
    pub fn ended(&mut self, now: u64, passed: bool) {
        self.passed_in = self.circumstances.filter(|_| passed);
        self.due = now + self.wait;
        self.wait = (2 * self.wait).min(LAST_WAIT);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn need(circumstances: u64, writes_only: bool) -> Option<Need> {
        Some(Need {
            writes_only,
            circumstances,
        })
    }

    /// The looks at which attempts begin, if each ends at once.
    fn attempts(looks: u64, passes: bool, need_at: impl Fn(u64) -> Option<Need>) -> Vec<u64> {
        let mut schedule = Schedule::default();
        let attempt = |&now: &u64| {
            let is_due = schedule.is_due(now, need_at(now));
            if is_due {
                schedule.began(now);
                schedule.ended(now, passes);
            }
            is_due
        };
        (0..looks).filter(attempt).collect()
    }

    #[test]
    fn a_failing_proof_backs_off_and_never_gives_up() {
        let times = attempts(10_000, false, |_| need(7, false));
        let waits = Vec::from_iter(times.windows(2).map(|two| two[1] - two[0]));
        assert_eq!(waits[..4], [5, 10, 20, 40]);
        assert_eq!(waits[9..], [LAST_WAIT; 4]);
    }

    #[test]
    fn a_change_ends_the_wait() {
        let times = attempts(102, false, |now| need(now / 100, false));
        assert_eq!(times, [1, 6, 16, 36, 76, 101]);
    }

    #[test]
    fn a_change_during_a_proof_is_not_lost() {
        let mut schedule = Schedule::default();
        assert!(!schedule.is_due(0, need(1, false)) && schedule.is_due(1, need(1, false)));
        schedule.began(1);
        schedule.ended(9, true);
        assert!(!schedule.is_due(9, need(2, true)) && schedule.is_due(10, need(2, true)));
    }

    #[test]
    fn flapping_devices_cause_no_storm() {
        assert!(attempts(100, true, |now| need(now, false)).is_empty());
        let times = attempts(2 * WINDOW, true, |now| need(now / 2, false));
        assert_eq!(times.len(), 2 * BURST);
    }

    #[test]
    fn a_verdict_for_reads_only_is_tried_once() {
        assert_eq!(attempts(10_000, true, |_| need(7, true)), [1]);
        assert!(attempts(100, true, |_| None).is_empty());
    }
}
