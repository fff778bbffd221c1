//! New request ids.

use std::cell::RefCell;

use crate::zset::{EntryId, Millis};

struct Generator {
    random: fastrand::Rng,
    millis: Millis,
    next: u128,
}

thread_local! {
    static GENERATOR: RefCell<Generator> = RefCell::new(Generator {
        random: fastrand::Rng::with_seed(ahash::RandomState::new().hash_one(0)),
        millis: Millis::MAX,
        next: 0,
    });
}

/// One thread's ids rise while it asks for the same millisecond, so they are appended to a log, not inserted.
pub fn fresh_id(millis: Millis) -> EntryId {
    GENERATOR.with_borrow_mut(|generator| {
        if generator.millis != millis {
            generator.millis = millis;
            // 73 of the 74 free bits, so that counting up cannot overflow.
            generator.next = generator.random.u128(..) >> 55;
        }
        let id = EntryId::new(millis, generator.next);
        generator.next += 1;
        id
    })
}
