//! Stdin, terminals and `tender exec`.

mod exec;
mod stdin;
mod terminal;

/// Bytes of every value, in which a lost, doubled or misplaced stretch shows.
fn noise(length: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(1);
    std::iter::repeat_with(|| random.u8(..)).take(length).collect()
}
