//! The parsers, and the rules that need no cluster.

use std::collections::BTreeSet;

use bus_schema::v1::JobId;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::getopt::{FirstWord, Given};
use crate::listings::format::{Field, MAX_COLUMNS, MAX_WIDTH, Table};
use crate::request::export::{Export, Variables};
use crate::request::header::{self, MAX_SCRIPT_BYTES};
use crate::request::options;
use crate::request::shape::Asked;
use crate::srun::plan::Plan;
use crate::srun::pmi::Pmi;
use crate::{hostlist, ids, units};

const FIELDS: &[Field<String>] = &[
    Field::new('j', "Name", "NAME", String::clone),
    Field::accounting("Length", 6, |it| it.len().to_string()),
];

fn given(command: &str, line: &str) -> Given {
    let words: Vec<_> = line.split_whitespace().map(String::from).collect();
    Given::read(&options::of(command), &words, FirstWord::BeginsCommand).unwrap()
}

fn read_header(script: impl AsRef<[u8]>) -> Result<header::Header, String> {
    header::read(script.as_ref(), &options::of("sbatch")).map_err(|error| format!("{error:#}"))
}

#[track_caller]
fn assert_fails<T>(outcome: Result<T, impl std::fmt::Display>, words: &str) {
    let Err(error) = outcome else { panic!("it did not fail with {words:?}") };
    assert!(format!("{error:#}").contains(words), "{error:#}");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_header_gives_the_same_options_however_it_is_written(
        values in vec("[a-z #%'=é-]{1,12}", 1..6),
        forms in vec((0..4_usize, "[ \t]{1,3}", "|[ \t]+(# why)?", "|\n|# note\n|  \n"), 6),
    ) {
        let mut script = String::from("#!/bin/sh\n");
        for (value, (form, gap, end, between)) in values.iter().zip(forms) {
            let flag = ["--job-name=", "--job-name ", "-J", "--job-n\t"][form];
            script += &format!("#SBATCH{gap}{flag}\"{value}\"{end}\n{between}");
        }
        let header = read_header(script + "true\n#SBATCH -J late").unwrap();
        prop_assert_eq!(header.given.options, Vec::from_iter(values.into_iter().map(|it| ("job-name", it))));
        prop_assert_eq!(header.remarks.len(), 1);
    }

    #[test]
    fn no_header_causes_a_panic(lines in vec("(#SBATCH)?[-=\"'\\\\# a-zN0-9:é\t]{0,30}", 0..5), bytes in vec(any::<u8>(), 0..9)) {
        let script = [b"#!/bin/sh\n", lines.join("\n").as_bytes(), &bytes].concat();
        match read_header(script) {
            Ok(header) => drop(Asked::read(&header.given)),
            Err(cause) => prop_assert!(!cause.is_empty()),
        }
    }

    #[test]
    fn packed_hosts_expand_to_the_same_hosts_in_the_same_order(hosts in vec("(n|gpu-|r1x)(|0{0,2}[0-9]{1,2}|9{17,21})", 0..30)) {
        prop_assert_eq!(hostlist::expand(&hostlist::pack(&hosts)).unwrap(), hosts);
    }

    #[test]
    fn any_list_of_hosts_is_refused_or_within_the_limit(text in "([né]|[0-9]{1,5}|[-,\\[\\] ]|\\[1-[0-9]{1,3}\\]){0,12}") {
        if let Ok(hosts) = hostlist::expand(&text) {
            prop_assert!(hosts.len() <= hostlist::MAX_HOSTS);
            prop_assert!(hosts.iter().all(|host| !host.is_empty() && !host.contains(['[', ']', ',', ' '])));
        }
    }

    #[test]
    fn a_column_has_its_width_and_a_row_one_line(name in any::<String>(), width in 1..40_usize, dot in "\\.?") {
        let tables = [
            Table::of_letters(FIELDS, &format!("%{dot}{width}j ")),
            Table::of_names(FIELDS, &format!("name:{dot}{width} ")),
            Table::of_accounting(FIELDS, &format!("na%{width}"), &Given::default()),
        ];
        for table in tables {
            let text = table.unwrap().text(&[format!("{name}\n\u{1b}")], false);
            prop_assert_eq!(text.chars().count(), width + 2);
            prop_assert_eq!(text.matches(char::is_control).count(), 1);
        }
    }

    #[test]
    fn no_format_causes_a_panic(format in "(%|j|name|len|[-.#:, é]|[0-9]{1,5}){0,12}") {
        let plain = Given::default();
        let tables = [Table::of_letters(FIELDS, &format), Table::of_names(FIELDS, &format), Table::of_accounting(FIELDS, &format, &plain)];
        for table in tables.into_iter().flatten() {
            prop_assert!(table.text(&["é-name".into()], true).lines().count() >= 2);
        }
    }

    #[test]
    fn no_value_causes_a_panic(text in "([0-9]{1,21}|[-:,=+'éKGT]|now|gpu){0,7}") {
        drop((units::mib(&text), units::limit(&text), units::gpus(&text), units::count_range(&text)));
        drop((units::moment(&text, true), units::moment(&text, false), Export::read(&text)));
    }

    #[test]
    fn a_limit_reads_back_as_it_is_shown(secs in 1..100_000_000_u64) {
        for text in [units::clock(secs), units::short_clock(secs)] {
            prop_assert_eq!(units::limit(&text).unwrap().unwrap().as_millis(), secs * 1000);
        }
    }

    #[test]
    fn an_elements_id_names_it(job in 1..u64::MAX, index in 0..ids::ELEMENTS as u32) {
        prop_assert_eq!(ids::element_of(ids::element_id(JobId(job), index)), Some((JobId(job), index)));
    }

    #[test]
    fn a_step_has_each_rank_once_and_fits_its_nodes(tasks in 1..40_u32, nodes in 1..5_usize, cpus in 1..9_u32, order in "block|cyclic") {
        let step = given("srun", &format!("-n{tasks} --exact -m {order} true"));
        let plan = Plan::new(&step, &Variables::new(), &["a", "b", "c", "d"][..nodes], (cpus, 0));
        prop_assert_eq!(plan.is_ok(), tasks <= cpus * nodes as u32);
        if let Ok(plan) = plan {
            let mut ranks: Vec<_> = plan.parts.iter().flat_map(|part| part.ranks.clone()).collect();
            ranks.sort_unstable();
            prop_assert_eq!(ranks, Vec::from_iter(0..tasks));
            prop_assert!(plan.layout().iter().all(|count| (1..=cpus).contains(count)));
        }
    }

    #[test]
    fn pmi_2_is_understood_however_it_is_cut(piece in 1..60_usize) {
        let message = |body: &str| format!("{:<6}{body}", body.len());
        let (mut pmi, init) = (Pmi::new(&[vec![0], vec![1]]), "cmd=init pmi_version=2\n");
        let mut say = |rank, text: String| {
            text.as_bytes().chunks(piece).for_each(|bytes| pmi.hear(rank, bytes).unwrap());
            Vec::from_iter(pmi.take_answers().into_values().map(|it| String::from_utf8(it).unwrap()))
        };
        let fence = message("cmd=kvs-fence;");
        let first = say(0, format!("{init}{}{fence}", message("cmd=kvs-put;key=k;value=a;;b;")));
        prop_assert!(!first[0].contains("fence"), "{first:?}");
        let second = say(1, format!("{init}{fence}{}", message("cmd=kvs-get;key=k;")));
        prop_assert!(second.iter().all(|it| it.contains("kvs-fence-response")) && second.len() == 2);
        prop_assert!(second[1].ends_with(&message("cmd=kvs-get-response;rc=0;found=TRUE;value=a;;b;")));
    }
}

#[test]
fn a_script_as_an_editor_saves_it_is_read_or_the_cause_is_named() {
    let clean = "#!/bin/sh\n#SBATCH --mem 1G\n# é\ntrue\n";
    let latin_1: Vec<_> = clean.chars().map(|letter| letter as u8).collect();
    let no_break_spaces = clean.replace(' ', "\u{a0}");
    for script in [latin_1, clean.trim_end().into(), no_break_spaces.into()] {
        assert_eq!(read_header(script), read_header(clean));
    }
    assert_fails(read_header(clean.replace('\n', "\r\n")), "line breaks");
    assert_fails(read_header(clean.replace('\n', "\r")), "line breaks");
    assert_fails(read_header(format!("\u{feff}{clean}")), "byte-order mark");
    assert_fails(read_header(clean.replace("--", "\u{2013}")), "word processor");
    let utf_16 = Vec::from_iter(clean.encode_utf16().flat_map(u16::to_le_bytes));
    assert_fails(read_header(utf_16), "UTF-16");
}

#[test]
fn what_is_beyond_a_limit_is_refused() {
    assert_fails(read_header(format!("#!{}", "x".repeat(MAX_SCRIPT_BYTES))), "128 KiB");
    assert_eq!(hostlist::expand("n[1-256]x[1-256]").unwrap().len(), hostlist::MAX_HOSTS);
    for list in ["n[1-256]x[1-256],m", "n[0-18446744073709551615]"] {
        assert_fails(hostlist::expand(list), "at most 65536");
    }
    assert_fails(Table::of_letters(FIELDS, &"%j".repeat(MAX_COLUMNS + 1)), "256 columns");
    assert_fails(Table::of_letters(FIELDS, &format!("%{}j", MAX_WIDTH + 1)), "at most 4096");
    assert!(Pmi::new(&[vec![0]]).hear(0, &[b'x'; 70_000]).is_err());
}

#[test]
fn no_two_options_of_a_command_have_one_name() {
    for command in ["sbatch", "srun", "salloc"] {
        let (known, mut seen) = (options::of(command), BTreeSet::new());
        for name in known.iter().flat_map(|it| it.trim_end_matches(['=', '?']).split(' ')) {
            assert!(seen.insert(name), "{command} has {name} twice");
        }
    }
}
