//! Seeds that once broke a promise. A change to what a seed picks makes them ordinary seeds, which must pass too.

use quotamesh_sim::fuzz::{self, Options};

#[test]
fn seeds_that_found_bugs_pass() {
    let found = [
        ("rates", 3_658, "room without rate, too small to report, was never filled"),
        ("rates", 6_096, "a frozen lender kept tokens in lent capacity through a lowering"),
        ("rates", 854, "two refused claims passed capacity to and fro for an hour"),
        ("stock", 3_449, "a member with no share counted as drained before it had passed on its reservations"),
        ("stock", 3_723, "a small credit was not reported"),
        ("stock", 4_644, "an import at a drained member was lost with it"),
        ("stock", 1_156, "a lost report left freed stock looking used"),
        ("rates", 6_508, "a claim outlived its use by minutes"),
        ("stock", 6_631, "the last unit lacked a crumb too small for a report"),
        ("stock", 2_809, "units waited behind a lost transfer for seconds"),
        ("stock", 10_140, "a waiter was refused on a report from before it came"),
        ("stock", 14_520, "a node with demand went on believing an old report"),
        ("stock", 29_494, "a retired peer counted as one that was out of reach"),
        ("stock", 35_270, "a guess made at a waiter's last try was never looked at again"),
        ("stock", 39_464, "a node that joined after a reset took recovered units for lost"),
        ("rates", 95_172, "a crumb meant for the first claim went to and fro between two later ones"),
        ("stock", 26_235, "units were held back for a silent peer that was only guessed to be in debt"),
        ("stock", 274, "units from a retired member outlived their write-off"),
        ("stock", 472, "one slow clock ended a write-off early"),
        ("stock", 954, "a repeated adjustment reported a part of its amount"),
        ("stock", 1_438, "freed stock was not reported, so the last unit was refused"),
        ("metering", 5_172, "after a reboot, an answer to an old round passed for an answer to a new one"),
        ("metering", 11_282, "an event lost its id before its duplicate came from a retired member's log"),
        ("metering", 13_791, "a stopping node logged a refund that it could not make"),
        ("metering", 11_999, "the tally took an heir's repeat of an answer for a second copy of the event"),
    ];
    for (workload, seed, bug) in found {
        let outcome = fuzz::run(seed, Options { only: Some(workload), ..Options::default() });
        assert_eq!(outcome.result.err(), None, "{bug}");
    }
}
