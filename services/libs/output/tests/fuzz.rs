//! Whatever a command prints, its view is bounded and holds nothing that could move a cursor.

use proptest::{prelude::*, test_runner::RngSeed};
use sidework_output::{Chunk, Extent, Medium, Part, Scanner, Source, page, view};
use sidework_proto::Result;

struct Log(Vec<u8>, Extent);

impl Source for Log {
    fn extent(&mut self) -> Result<Extent> {
        Ok(self.1)
    }

    fn read(&mut self, offset: u64, max: u64) -> Result<Chunk> {
        let run = self.1.run(offset, max);
        Ok(Chunk { start: run.start, data: self.0[run.start as usize..run.end as usize].into() })
    }
}

fn any_output() -> impl Strategy<Value = Vec<u8>> {
    let pieces = [
        "\x1b",
        "\x1b[",
        "\x1b]",
        "\x1bP",
        "65535",
        "2",
        ";",
        "A",
        "B",
        "F",
        "G",
        "H",
        "J",
        "K",
        "\r",
        "\n",
        "\x08",
        "\x07",
        "🦀",
        "\u{9b}",
        "some text",
    ];
    let piece = prop_oneof![4 => prop::sample::select(pieces.to_vec()).prop_map(Vec::from), 1 => prop::collection::vec(any::<u8>(), 1..4)];
    prop::collection::vec(piece, 0..300).prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn fuzz_a_view_a_page_and_a_match_are_plain_and_bounded(raw in any_output(), max in 1..600usize, gap in (0..400u64, 0..400u64), both_ends: bool) {
        let (total, plain) = (raw.len() as u64, |text: &str| !text.contains(|c: char| c.is_control() && !"\n\t".contains(c)));
        let extent = if gap.0 < gap.1 && gap.1 <= total { Extent { head: gap.0, tail_start: gap.1, total } } else { Extent::whole(total) };
        let shown = view(&mut Log(raw.clone(), extent), if both_ends { Part::BothEnds } else { Part::End }, max).unwrap();
        prop_assert!(shown.text.len() <= max && plain(&shown.text) && (0..=shown.total_bytes).contains(&shown.omitted_bytes), "{:?}", shown);
        let chunk = Chunk { start: 0, data: raw };
        for medium in [Medium::Screen, Medium::Text] {
            let (text, next_offset) = page(medium, &chunk, total + u64::from(both_ends));
            prop_assert!(plain(&text) && next_offset <= total);
            let found = Scanner::of(medium, "text.", 0).unwrap().feed(&chunk);
            prop_assert!(found.is_none_or(|found| plain(&found.line) && found.next_offset <= total));
        }
    }
}

#[test]
fn no_more_is_omitted_than_was_written() {
    let raw = b"a\n12345\xc2\x9b";
    let shown = view(&mut Log(raw.into(), Extent::whole(9)), Part::End, 1).unwrap();
    assert_eq!((shown.omitted_bytes, shown.total_bytes), (9, 9));
}
