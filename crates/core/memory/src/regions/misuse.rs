//! What is known of a key that has been refused.

use softverbs_proto::explain::{KeyFault, KeyMisuse};
use softverbs_proto::verbs::{Access, KeyError, Place};
use softverbs_wire::Key;

use super::MemoryTable;
use super::windows::{other_key, window_id};

impl MemoryTable {
    /// Describes an access of `len` bytes that has failed with `error`.
    #[cold]
    pub fn describe_fault(&self, error: KeyError, place: &Place, len: u64) -> KeyFault {
        let (key, mut fault) = (place.key, KeyFault::new(error, place, len));
        let lkey = if self.remote_rights(other_key(key)).is_some() { other_key(key) } else { key };
        fault.region = self.keys.region(lkey).map(|region| (region.iova, region.len));
        fault.misuse = match error {
            KeyError::Rights if fault.is_remote() && self.remote_rights(key).is_some() => {
                Some(KeyMisuse::LkeyAsRkey)
            }
            KeyError::Unknown if lkey != key && !fault.is_remote() && len > 0 => {
                Some(KeyMisuse::RkeyAsLkey)
            }
            KeyError::Unknown => self.misuse_of_unknown(&fault),
            _ => None,
        };
        let has_died = |key| self.keys.has_died_lately(key);
        fault.deregistered = error == KeyError::Unknown
            && fault.misuse.is_none()
            && (has_died(key) || has_died(other_key(key)));
        fault
    }

    /// The rights of the R_Key of the region with this L_Key, if the two differ.
    pub fn remote_rights(&self, lkey: Key) -> Option<Access> {
        self.windows.read().remote_rights.get(&lkey).copied()
    }

    fn misuse_of_unknown(&self, fault: &KeyFault) -> Option<KeyMisuse> {
        let (table, key) = (self.windows.read(), fault.key);
        let reversed = Key(key.0.swap_bytes());
        match table.windows.get(&window_id(key)) {
            Some(_) if !fault.is_remote() && fault.len > 0 => Some(KeyMisuse::RkeyAsLkey),
            Some(window) if window.key() != key => Some(KeyMisuse::OtherBinding),
            // A window that is bound fails only once its region has gone.
            Some(window) => window.region().is_none().then_some(KeyMisuse::UnboundWindow),
            None if table.freed.contains(&window_id(key)) => Some(KeyMisuse::FreedWindow),
            None => (self.keys.region(reversed).is_some()
                || table.remote_rights.contains_key(&other_key(reversed))
                || table.windows.get(&window_id(reversed)).is_some_and(|it| it.key() == reversed))
            .then_some(KeyMisuse::ByteOrder),
        }
    }
}
