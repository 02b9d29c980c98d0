//! Reads command lines as `getopt_long` does, which is how Slurm reads them and its `#SBATCH` lines.
//!
//! An option is described by its names and what it takes, as in `"t time="`. The first long name is the one
//! that it goes by. `=` means that it needs a value, and `?` that one may be joined to it.

use std::fmt;

use anyhow::{Context, Result, bail};
use bus_schema::quote;

const ALWAYS: [&str; 2] = ["help usage", "V version"];

/// Not a failure: the text that was asked for.
#[derive(Debug)]
pub struct Help(String);

impl fmt::Display for Help {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for Help {}

fn names(option: &'static str) -> impl Iterator<Item = &'static str> {
    option.trim_end_matches(['=', '?']).split(' ')
}

pub fn name_of(option: &'static str) -> &'static str {
    names(option).find(|name| name.len() > 1).unwrap_or(option)
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Given {
    /// In their order. One that takes no value has an empty one.
    pub options: Vec<(&'static str, String)>,
    pub words: Vec<String>,
}

/// What the first word that is no option means.
#[derive(Clone, Copy, PartialEq)]
pub enum FirstWord {
    BeginsCommand,
    IsOneOfMany,
}

impl Given {
    pub fn read(known: &[&'static str], words: &[String], first: FirstWord) -> Result<Self> {
        let (mut given, mut rest) = (Self::default(), words.iter());
        while let Some(word) = rest.next() {
            match word.strip_prefix('-').filter(|flags| !flags.is_empty()) {
                Some("-") => break,
                Some(flags) => match flags.strip_prefix('-') {
                    Some(long) => given.read_long(known, long, &mut rest)?,
                    None => given.read_short(known, flags, &mut rest)?,
                },
                None => {
                    given.words.push(word.clone());
                    if first == FirstWord::BeginsCommand {
                        break;
                    }
                }
            }
        }
        given.words.extend(rest.cloned());
        if given.has("version") {
            bail!(Help(format!("slurm {}", crate::VERSION)));
        }
        if given.has("help") {
            bail!(Help(help(known)));
        }
        Ok(given)
    }

    fn read_long<'a>(
        &mut self,
        known: &[&'static str],
        text: &str,
        rest: &mut impl Iterator<Item = &'a String>,
    ) -> Result<()> {
        let (name, joined) = text.split_once('=').map_or((text, None), |(a, b)| (a, Some(b)));
        let having = |is_it: &dyn Fn(&str) -> bool| -> Vec<_> {
            let is_named =
                |option: &&'static str| names(option).any(|it| it.len() > 1 && is_it(it));
            known.iter().copied().chain(ALWAYS).filter(is_named).collect()
        };
        let option = match (&having(&|it| it == name)[..], &having(&|it| it.starts_with(name))[..])
        {
            (&[option, ..], _) | (_, &[option]) => option,
            (_, []) => bail!("unrecognized option {}", quote(&format!("--{name}"))),
            (_, several) => {
                let names: Vec<_> = several.iter().take(8).map(|it| name_of(it)).collect();
                bail!(
                    "option {} is ambiguous: --{}",
                    quote(&format!("--{name}")),
                    names.join(", --")
                )
            }
        };
        self.add(option, joined, rest)
    }

    fn read_short<'a>(
        &mut self,
        known: &[&'static str],
        flags: &str,
        rest: &mut impl Iterator<Item = &'a String>,
    ) -> Result<()> {
        for (at, letter) in flags.char_indices() {
            let (name, joined) = flags[at..].split_at(letter.len_utf8());
            let mut all = known.iter().copied().chain(ALWAYS);
            let option = all.find(|option| names(option).any(|own| own == name));
            let option =
                option.with_context(|| format!("invalid option {}", quote(&format!("-{name}"))))?;
            if option.ends_with(['=', '?']) {
                return self.add(option, Some(joined).filter(|it| !it.is_empty()), rest);
            }
            self.add(option, None, rest)?;
        }
        Ok(())
    }

    fn add<'a>(
        &mut self,
        option: &'static str,
        joined: Option<&str>,
        rest: &mut impl Iterator<Item = &'a String>,
    ) -> Result<()> {
        let name = name_of(option);
        let value = match joined {
            Some(_) if !option.ends_with(['=', '?']) => bail!("option --{name} takes no value"),
            None if option.ends_with('=') => {
                rest.next().with_context(|| format!("option --{name} needs a value"))?
            }
            _ => joined.unwrap_or_default(),
        };
        self.options.push((name, value.to_owned()));
        Ok(())
    }

    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    /// The last counts.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.last_of(&[name]).map(|(_, value)| value)
    }

    /// Of options that replace each other.
    pub fn last_of(&self, names: &[&str]) -> Option<(&'static str, &str)> {
        let found = self.options.iter().rfind(|(name, _)| names.contains(name));
        found.map(|(name, value)| (*name, value.as_str()))
    }

    /// Every value, split at commas.
    pub fn list<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        let values = self.options.iter().filter(move |(own, _)| *own == name);
        values.flat_map(|(_, value)| value.split(',')).map(str::trim).filter(|it| !it.is_empty())
    }

    /// Whether the list is not given, or has this.
    pub fn allows(&self, name: &str, value: &str) -> bool {
        !self.has(name) || self.list(name).any(|it| it == value)
    }

    pub fn parsed<T>(&self, name: &str, read: impl Fn(&str) -> Result<T>) -> Result<Option<T>> {
        let context = |value| format!("Invalid --{name} specification {}", quote(value));
        self.get(name).map(|value| read(value).with_context(|| context(value))).transpose()
    }

    /// A number from 1.
    pub fn count(&self, name: &str) -> Result<Option<u32>> {
        self.parsed(name, crate::units::count)
    }

    /// Takes each option that is not given from its variable, whose name is `prefix` and the ending.
    pub fn fall_back_on(&mut self, prefix: &str, variables: &[(&'static str, &str)]) {
        for &(name, ending) in variables {
            if let Some(value) =
                crate::variable(&format!("{prefix}{ending}")).filter(|_| !self.has(name))
            {
                self.options.insert(0, (name, value));
            }
        }
    }
}

fn help(known: &[&'static str]) -> String {
    let line = |option: &&'static str| {
        let dashed =
            names(option).map(|it| format!("{}{it}", if it.len() == 1 { "-" } else { "--" }));
        let value = match option.chars().last() {
            Some('=') => "=VALUE",
            Some('?') => "[=VALUE]",
            _ => "",
        };
        format!("  {}{value}\n", dashed.collect::<Vec<_>>().join(", "))
    };
    let options: String = known.iter().map(line).collect();
    format!(
        "This is Tender's version of a Slurm command. Its options mean what they do in Slurm, and it \
         says so\nif it cannot follow one. Tender's manual lists what differs, in from-slurm.md.\n\n{options}"
    )
}
