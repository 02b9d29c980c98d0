//! What the allocator has to say, until its caller takes it.

use std::collections::BTreeMap;

use bus_schema::internal::{MAX_PLACES, Post, ShardNews, ToProxy};

use crate::core::state::State;
use crate::core::state::framework::Framework;
use crate::core::state::keys::FrameworkKey;

/// Offers list an agent's GPUs and attributes, and a batch of them must fit one message.
const GRANTS_AT_ONCE: usize = 100;
/// So must the places of all the gangs that wait.
const PLACES_AT_ONCE: usize = MAX_PLACES;

#[derive(Default)]
pub struct Outbox {
    pub posts: Vec<Post>,
    /// It is gathered, so that each proxy gets one message.
    pub news: BTreeMap<FrameworkKey, ShardNews>,
    pub news_has_availabilities: bool,
}

impl Outbox {
    pub fn post_news(&mut self, state: &State) {
        self.news_has_availabilities = false;
        while let Some((key, mut news)) = self.news.pop_first() {
            let Framework { id, term, .. } = &state.frameworks[key];
            let post = |news| {
                Post::Proxy(id.clone(), ToProxy::Shard { from: state.run, term: *term, news })
            };
            while news.grants.len() > GRANTS_AT_ONCE {
                let grants = news.grants.drain(..GRANTS_AT_ONCE).collect();
                self.posts.push(post(ShardNews { grants, ..ShardNews::default() }));
            }
            let mut room = PLACES_AT_ONCE;
            for availability in std::mem::take(&mut news.availabilities) {
                let size = availability.2.len();
                if size > room {
                    self.posts.push(post(std::mem::take(&mut news)));
                    room = PLACES_AT_ONCE;
                }
                room = room.saturating_sub(size);
                news.availabilities.push(availability);
            }
            self.posts.push(post(news));
        }
    }
}
