//! Fuzz target: a scraper's request.

use tightwire_fuzz::fuzz;

use super::*;

#[test]
fn http_requests() {
    let samples = [
        "GET /metrics HTTP/1.1\r\nHost: gateway:9586\r\nAccept: */*\r\n\r\n",
        "HEAD /metrics?a=b HTTP/1.0\n\n",
    ];
    fuzz(10_000, &samples, |input| {
        let is_served = parse(input).is_some_and(|request| request.target == Ok(Target::Metrics));
        let start = input.trim_ascii_start();
        let asks = [&b"GET /metrics"[..], b"HEAD /metrics"].map(|it| start.starts_with(it));
        assert!(!is_served || asks.contains(&true));
        is_served
    });
}
