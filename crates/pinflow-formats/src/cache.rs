//! A least-recently-used cache whose values are made once, however many threads ask at once.
//!
//! The entries' weights stay within the budget, except that the two newest always stay: a reader
//! that crosses from one oversized value to the next must not make either twice.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pinflow::Result;

const ALWAYS_KEPT: usize = 2;
/// Keeps the linear search short when the values are tiny.
const MAX_ENTRIES: usize = 512;

pub(crate) struct Cache<K, V> {
    budget: usize,
    /// The most recently used first.
    entries: Mutex<VecDeque<Entry<K, V>>>,
}

struct Entry<K, V> {
    key: K,
    weight: usize,
    value: Arc<Mutex<Option<Arc<V>>>>,
}

impl<K: PartialEq, V> Cache<K, V> {
    pub fn new(budget: usize) -> Self {
        Self { budget, entries: Mutex::default() }
    }

    /// The value for `key`. Only those who ask for the same key wait while it is made.
    pub fn get(&self, key: K, weight: usize, make: impl FnOnce() -> Result<V>) -> Result<Arc<V>> {
        let slot = self.touch(key, weight);
        let mut slot = lock(&slot);
        if let Some(value) = &*slot {
            return Ok(value.clone());
        }
        Ok(slot.insert(Arc::new(make()?)).clone())
    }

    /// Whether [`Cache::get`] would now have to wait for another thread.
    pub fn is_being_made(&self, key: &K) -> bool {
        lock(&self.entries).iter().any(|entry| entry.key == *key && entry.value.try_lock().is_err())
    }

    /// Makes the value for `key` unless it is there or on its way. Says whether `make` was called.
    ///
    /// An error is dropped: whoever asks for the value meets it again.
    pub fn prepare(&self, key: K, weight: usize, make: impl FnOnce() -> Result<V>) -> bool {
        let slot = self.touch(key, weight);
        let Some(mut slot) = slot.try_lock().ok().filter(|slot| slot.is_none()) else {
            return false;
        };
        *slot = make().ok().map(Arc::new);
        true
    }

    pub fn remove(&self, key: &K) {
        lock(&self.entries).retain(|entry| entry.key != *key);
    }

    fn touch(&self, key: K, weight: usize) -> Arc<Mutex<Option<Arc<V>>>> {
        let mut entries = lock(&self.entries);
        let found = entries.iter().position(|entry| entry.key == key);
        let entry = found.and_then(|index| entries.remove(index));
        let entry = entry.unwrap_or_else(|| Entry { key, weight, value: Arc::default() });
        let slot = entry.value.clone();
        entries.push_front(entry);
        if found.is_none() {
            let mut total = 0;
            let fitting = entries.iter().take_while(|entry| {
                total += entry.weight;
                total <= self.budget
            });
            let kept = fitting.count().clamp(ALWAYS_KEPT, MAX_ENTRIES);
            entries.truncate(kept);
        }
        slot
    }
}

/// Locks `mutex` even after a panic: this crate changes guarded values in single steps.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use super::*;

    #[test]
    fn threads_that_ask_together_share_one_value() {
        let (cache, made, start) = (Cache::new(1), AtomicUsize::new(0), Barrier::new(8));
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    start.wait();
                    cache.get("page", 100, || Ok(made.fetch_add(1, Relaxed))).unwrap()
                });
            }
        });
        assert_eq!(made.into_inner(), 1);
    }

    #[test]
    fn a_value_that_is_on_its_way_is_not_prepared_again() {
        let cache = Cache::new(9);
        let make_first = || {
            assert!(cache.is_being_made(&1) && !cache.prepare(1, 1, || Ok('x')));
            assert!(cache.prepare(2, 1, || Ok('b')) && !cache.prepare(2, 1, || Ok('x')));
            Ok('a')
        };
        assert_eq!(*cache.get(1, 1, make_first).unwrap(), 'a');
        assert_eq!(*cache.get(2, 1, || Ok('x')).unwrap(), 'b');
    }

    #[test]
    fn the_least_recently_used_value_leaves_when_the_budget_is_passed() {
        let cache = Cache::new(3);
        let mut made = Vec::new();
        for key in [1, 2, 3, 1, 4, 1, 2] {
            let make = || {
                made.push(key);
                Ok(())
            };
            cache.get(key, 1, make).unwrap();
        }
        assert_eq!(made, [1, 2, 3, 4, 2]);
    }
}
