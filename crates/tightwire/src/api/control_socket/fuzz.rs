//! Fuzz target: requests.

use tightwire_fuzz::fuzz;

use super::*;

#[test]
fn control_requests() {
    let question = r#"{"explain":{"source":"10.0.0.1","destination":"::1","protocol":"Udp","port":7,"size":64}}"#;
    let filter = Filter::parse("not tcp src net 10.0.0.0/8 port 53 plain").unwrap();
    let samples = [
        Request::Show.line(),
        Request::Capture(filter).line(),
        Request::PeekAt(PeerFilter::Matching("a\n".into())).line(),
        format!("{question}\n"),
    ];
    fuzz(10_000, &samples, |input| {
        let request = Request::parse(&String::from_utf8_lossy(input));
        (request.map(|request| assert_eq!(Request::parse(&request.line()), Some(request))))
            .is_some()
    });
}
