//! Reads all the records beneath a prefix, in steps, so that most can be read before they are needed.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use async_nats::jetstream::stream::LastRawMessageErrorKind;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use serde::de::DeserializeOwned;

use super::{REQUESTS_AT_ONCE, Store, decode, failed};
use crate::RuntimeError;

/// Far less than the marker of a deletion is kept, which is all that would show one.
const LONGEST_KEPT: Duration = Duration::from_secs(30);
/// With more writes since, it is as fast to begin again.
const MOST_CAUGHT_UP: u64 = 1024;

pub(crate) struct Listing {
    prefix: String,
    began: Instant,
    /// When the bucket was made, and its last sequence, as the keys were listed.
    as_of: (SystemTime, u64),
    /// By their whole keys. `None` has yet to be read.
    records: BTreeMap<String, Option<Bytes>>,
}

impl Store {
    /// The records whose keys begin with `prefix` and a dot, by the rest of their keys.
    pub async fn list<T: DeserializeOwned>(
        &self,
        prefix: &str,
    ) -> Result<BTreeMap<String, T>, RuntimeError> {
        self.list_some(prefix, |_| true).await
    }

    /// As [`Self::list`], without the cost of reading those that are not wanted.
    pub async fn list_some<T: DeserializeOwned>(
        &self,
        prefix: &str,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<BTreeMap<String, T>, RuntimeError> {
        let prefix = format!("{}.", prefix.trim_end_matches('.'));
        let is_wanted = |key: &str| key.strip_prefix(&prefix).is_some_and(&is_wanted);
        let early = match self.fence.as_ref().and_then(|fence| fence.take_early(&prefix)) {
            Some(early) => self.catch_up(early).await?,
            None => None,
        };
        let mut listing = match early {
            Some(listing) => listing,
            None => self.begin_listing(&prefix, is_wanted).await?,
        };
        listing.records.retain(|key, _| is_wanted(key));
        self.read_rest(&mut listing).await?;
        let found = listing.records.into_iter().filter_map(|(key, value)| Some((key, value?)));
        let read = |(key, value): (String, Bytes)| {
            self.note(&key, &value);
            Ok((key[prefix.len()..].to_owned(), decode(&key, &value)?))
        };
        found.map(read).collect()
    }

    /// `prefix` ends in a dot.
    pub(crate) async fn begin_listing(
        &self,
        prefix: &str,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<Listing, RuntimeError> {
        let (began, (as_of, keys)) = (Instant::now(), self.survey(prefix).await?);
        let keys = keys.into_iter().map(|rest| format!("{prefix}{rest}"));
        let records = keys.filter(|key| is_wanted(key)).map(|key| (key, None)).collect();
        Ok(Listing { prefix: prefix.into(), began, as_of, records })
    }

    /// What it has read stays if it is cut short.
    pub(crate) async fn read_rest(&self, listing: &mut Listing) -> Result<(), RuntimeError> {
        let unread = listing.records.iter().filter(|(_, value)| value.is_none());
        let keys: Vec<_> = unread.map(|(key, _)| key.clone()).collect();
        // Not through a consumer, which waits in vain for a record that is deleted meanwhile.
        let read = async |key: String| {
            let value = self.bucket.get(&key).await.map_err(failed("read", &key))?;
            Ok::<_, RuntimeError>((key, value))
        };
        let mut all = futures_util::stream::iter(keys).map(read).buffer_unordered(REQUESTS_AT_ONCE);
        while let Some((key, value)) = all.try_next().await? {
            listing.records.insert(key, value);
        }
        Ok(())
    }

    /// Marks what has been written since as unread. `None` if the listing is of no use.
    async fn catch_up(&self, mut listing: Listing) -> Result<Option<Listing>, RuntimeError> {
        let Listing { prefix, began, as_of: (created, known), records } = &mut listing;
        let info = self.stream.get_info().await.map_err(failed("list", prefix))?;
        let written = info.state.last_sequence.checked_sub(*known);
        if SystemTime::from(info.created) != *created
            || written.is_none_or(|written| written > MOST_CAUGHT_UP)
            || began.elapsed() > LONGEST_KEPT
        {
            return Ok(None);
        }
        for _ in 0..=MOST_CAUGHT_UP {
            let next = self.stream.raw_message_builder().sequence(*known + 1);
            match next.next_by_subject(self.subject(&format!("{prefix}>"))).send().await {
                Ok(message) => {
                    *known = message.sequence;
                    let key = message.subject.strip_prefix(&self.bucket.prefix);
                    records.extend(key.map(|key| (key.to_owned(), None)));
                }
                Err(error) if error.kind() == LastRawMessageErrorKind::NoMessageFound => {
                    return Ok(Some(listing));
                }
                Err(error) => return Err(failed("list", prefix)(error)),
            }
        }
        Ok(None)
    }
}

impl Listing {
    pub(super) fn is_of(&self, prefix: &str) -> bool {
        self.prefix == prefix
    }
}
