//! Tender's names for Mesos' freer ones. Each depends on the Mesos name alone, so any gateway finds
//! the same. Changing a rule here cuts running frameworks off from their tasks.

use bus_schema::limits::MAX_NAME_BYTES;
use bus_schema::{FrameworkName, ParseError, RoleName};
use ring::digest::{SHA256, digest};

/// The role of a framework that names none.
pub const ANY_ROLE: &str = "*";
const READABLE_CHARS: usize = 31;

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn fingerprint(text: &str) -> [u8; 16] {
    std::array::from_fn({
        let whole = digest(&SHA256, text.as_bytes());
        move |at| whole.as_ref()[at]
    })
}

fn word(text: &str, longest: usize) -> String {
    let plain = |it: char| if it.is_ascii_alphanumeric() || it == '-' { it } else { '_' };
    text.chars().take(longest).map(plain).collect()
}

pub fn new_framework_id(name: &str, random: &[u8; 8]) -> String {
    let name = if name.is_empty() { "mesos" } else { name };
    format!("{}-{}", word(name, READABLE_CHARS), hex(random))
}

pub fn framework_name(id: &str) -> Result<FrameworkName, ParseError> {
    let hashed = || format!("{}-{}", word(id, READABLE_CHARS), hex(&fingerprint(id)));
    id.parse().or_else(|_| hashed().parse())
}

/// A framework's roles, as it spells them and as Tender does.
#[derive(Debug, Clone)]
pub struct Roles(Vec<(String, RoleName)>);

impl Roles {
    pub fn new(theirs: Vec<String>, default: &RoleName) -> Result<Self, ParseError> {
        let ours = |role: &str| match role {
            ANY_ROLE => Ok(default.clone()),
            _ => {
                let parts: Vec<_> = role.split('/').map(|it| word(it, MAX_NAME_BYTES)).collect();
                parts.join("/").parse()
            }
        };
        let pairs = theirs.into_iter().map(|role| ours(&role).map(|ours| (role, ours)));
        pairs.collect::<Result<_, _>>().map(Self)
    }

    pub fn ours(&self, mut chosen: impl FnMut(&String) -> bool) -> Vec<RoleName> {
        self.0.iter().filter(|pair| chosen(&pair.0)).map(|pair| pair.1.clone()).collect()
    }

    pub fn theirs<'a>(&'a self, role: &'a RoleName) -> &'a str {
        self.0.iter().find(|pair| pair.1 == *role).map_or(role.as_str(), |pair| &pair.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_framework_id_has_one_lasting_name() {
        let name = |id: &str| framework_name(id).unwrap().to_string();
        let new = new_framework_id("Spark: Pi", &[0xab; 8]);
        assert_eq!((new.as_str(), name(&new)), ("Spark__Pi-abababababababab", new.clone()));
        assert_eq!(name("a.b"), format!("a_b-{}", hex(&fingerprint("a.b"))));
        assert_eq!(hex(&fingerprint("abc")), "ba7816bf8f01cfea414140de5dae2223");
        assert_ne!(name("a.b"), name("a b"));
        assert_eq!(name(&"é>".repeat(500)).len(), MAX_NAME_BYTES);
    }

    #[test]
    fn roles_go_there_and_back() {
        let theirs = ["*", "eng.ml/a+b", "web"].map(String::from);
        let roles = Roles::new(theirs.to_vec(), &"ann".parse().unwrap()).unwrap();
        let ours = roles.ours(|_| true);
        assert_eq!(format!("{ours:?}"), r#"["ann", "eng_ml/a_b", "web"]"#);
        assert!(ours.iter().map(|role| roles.theirs(role)).eq(&theirs));
    }
}
