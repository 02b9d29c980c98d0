//! The patterns in the names of output files, such as `slurm-%A_%a.out`.

/// Slurm's for a job that is no array.
const NO_INDEX: u32 = u32::MAX - 1;
const MAX_WIDTH: usize = 10;

#[derive(Debug, Clone, Copy)]
pub struct Names<'a> {
    /// The element's own, in an array.
    pub job: u128,
    pub array: u64,
    pub index: Option<u32>,
    pub name: &'a str,
    pub user: &'a str,
    pub node: &'a str,
    pub node_number: usize,
    /// `None` in the batch script.
    pub step: Option<u32>,
    pub task: u32,
}

impl Names<'_> {
    pub fn fill(&self, pattern: &str) -> String {
        if pattern.contains('\\') {
            return pattern.replace('\\', "");
        }
        let (mut name, mut rest) = (String::new(), pattern);
        while let Some((plain, after)) = rest.split_once('%') {
            name += plain;
            let letters = after.trim_start_matches(|letter: char| letter.is_ascii_digit());
            let width = after[..after.len() - letters.len()].parse().unwrap_or(0).min(MAX_WIDTH);
            let padded = |number: u128| format!("{number:0width$}");
            let filled = match (letters.chars().next(), self.step) {
                (Some('%'), _) => "%".into(),
                (Some('A'), _) => padded(self.array.into()),
                (Some('a'), _) => padded(self.index.unwrap_or(NO_INDEX).into()),
                (Some('b'), _) => padded((self.index.unwrap_or(NO_INDEX) % 10).into()),
                (Some('J'), Some(step)) => format!("{}.{step}", padded(self.job)),
                (Some('j' | 'J'), _) => padded(self.job),
                (Some('s'), Some(step)) => padded(step.into()),
                (Some('s'), None) => "batch".into(),
                (Some('n'), _) => padded(self.node_number as u128),
                (Some('t'), _) => padded(self.task.into()),
                (Some('N'), _) => self.node.into(),
                (Some('u'), _) => self.user.into(),
                (Some('x'), _) => self.name.into(),
                _ => {
                    name.push('%');
                    rest = after;
                    continue;
                }
            };
            name += &filled;
            rest = &letters[1..];
        }
        name + rest
    }
}
