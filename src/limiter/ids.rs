//! New ids for requests and takes.

use std::cell::RefCell;
use std::hash::{BuildHasher, RandomState};

use crate::policy::Charge;
use crate::zset::{EntryId, Millis};

struct Generator {
    random: fastrand::Rng,
    millis: Millis,
    next: u128,
}

/// The bits of a take's id that cannot be guessed. The 12 before them count the takes of a millisecond.
const SECRET_BITS: u32 = 60;

#[derive(Default)]
struct TakeGenerator {
    /// SipHash under a key from the operating system, so that no id tells anything of another.
    secret: RandomState,
    issued: u64,
    millis: Millis,
    rank: u128,
}

thread_local! {
    static TAKE_GENERATOR: RefCell<TakeGenerator> = RefCell::default();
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

/// The id for a decision about these charges.
pub(super) fn id_for(charges: &[Charge<'_>], millis: Millis) -> EntryId {
    if charges.first().is_some_and(|charge| charge.policy.is_for_take) { take_id(millis) } else { fresh_id(millis) }
}

/// Whoever knows it can settle the take. It rises within a millisecond, as [`fresh_id`] does.
fn take_id(millis: Millis) -> EntryId {
    TAKE_GENERATOR.with_borrow_mut(|generator| {
        generator.rank = if generator.millis == millis { generator.rank + 1 } else { 0 };
        generator.millis = millis;
        generator.issued += 1;
        let secret = generator.secret.hash_one(generator.issued) >> (u64::BITS - SECRET_BITS);
        EntryId::of_take(millis, (generator.rank << SECRET_BITS) | u128::from(secret))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn take_ids_rise_and_differ_in_about_half_of_their_secret_bits() {
        let ids: Vec<_> = (0..4096).map(|_| take_id(7)).collect();
        assert!(ids.is_sorted());
        assert!(ids.iter().all(|id| id.is_take() && !id.settled().is_take() && !id.merged().is_take()));
        for bit in 0..SECRET_BITS {
            let flips = ids.windows(2).filter(|pair| (pair[0].bits() ^ pair[1].bits()) >> bit & 1 == 1).count();
            assert!((1700..2400).contains(&flips), "bit {bit}: {flips}");
        }
        assert!((0..4096).all(|millis| take_id(7).is_take() && !fresh_id(millis).is_take()));
    }
}
