//! Fuzz targets: filters, and the stream of records.

use tightwire_fuzz::fuzz;

use super::*;

const PACKET: &[u8] =
    b"\x45\0\0\x1c\0\0\0\0\x40\x11\0\0\x0a\0\0\x01\x0a\0\x01\x02\0\x07\0\x35\0\x08\0\0";

#[test]
fn capture_filters() {
    let samples = [
        "udp and not port 54 src 10.0.0.1 dst net 10.0.1.0/24 plain",
        "not icmp tcp encrypted host 2001:db8::1 src port 7",
    ];
    fuzz(10_000, &samples, |input| {
        let text = String::from_utf8_lossy(input);
        let filter = Filter::parse(&text);
        match &filter {
            Err(error) => assert!(!error.contains(char::is_control), "{error:?}"),
            // The packet is UDP, so adding the term `udp` must change nothing.
            Ok(filter) => {
                let narrower = Filter::parse(&format!("{text} udp"));
                let matches = |it: &Filter| it.matches(false, PACKET);
                assert!(narrower.iter().all(|it| matches(it) == matches(filter)));
            }
        }
        filter.is_ok()
    });
}

#[test]
fn capture_records() {
    let bytes_of = |record: &Record| {
        let mut bytes = Vec::new();
        record.write(&mut bytes).unwrap();
        bytes
    };
    let sample = Record {
        packet: PACKET.into(),
        ..Record::default()
    };
    fuzz(5000, &[bytes_of(&sample)], |mut input| {
        let again = |record| assert_eq!(Record::read(&mut &*bytes_of(&record)).unwrap(), record);
        Record::read(&mut input).map(again).is_ok()
    });
}
