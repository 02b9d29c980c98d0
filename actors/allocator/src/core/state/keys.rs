//! The keys by which the parts of the state refer to each other.

pub type FrameworkKey = usize;
pub type RequestKey = usize;
pub type AccountKey = usize;
/// The account that a role counts in first: its own, or the nearest above.
pub type Nearest = Option<AccountKey>;
/// An account's limit, or with `None` the guarantees of others.
pub type Scope = Option<AccountKey>;
pub type AgentKey = usize;
pub type ClassKey = usize;
pub type TenantKey = usize;
/// Rises with age, and is never used twice.
pub type OfferKey = u64;
pub type NodeKey = usize;
