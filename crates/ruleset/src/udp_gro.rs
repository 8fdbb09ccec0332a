//! Decides whether the rules treat a GSO packet of UDP as they would treat each of its datagrams.

use crate::rule::{Action, Field, Header, Lookup, Rule, Test, Truth, Value, Verdict};
use crate::{Family, RuleSet};

const NFPROTO_IPV4: u128 = 2;
const NFPROTO_IPV6: u128 = 10;
const IPPROTO_UDP: u128 = 17;

impl RuleSet {
    /// False if a rule that a datagram could meet reads its length or payload, keeps state for it,
    /// logs it or changes it. Whether the rule's chain is reached is not considered.
    pub fn allows_udp_gro(&self) -> bool {
        self.chains.iter().all(|chain| {
            let families: &[bool] = match chain.name.family {
                Family::Ip => &[true],
                Family::Ip6 => &[false],
                Family::Inet => &[true, false],
            };
            families.iter().all(|&is_ipv4| {
                let datagrams = Datagrams {
                    rules: self,
                    is_ipv4,
                };
                chain.rules.iter().all(|it| datagrams.are_alike_to(it))
            })
        })
    }
}

/// The datagrams of any one GSO packet. They differ from it only in lengths, IPv4 IDs, checksums and
/// payloads.
struct Datagrams<'a> {
    rules: &'a RuleSet,
    is_ipv4: bool,
}

impl Datagrams<'_> {
    fn are_alike_to(&self, rule: &Rule) -> bool {
        let actions = rule.steps.iter().map(|it| &it.action);
        let mut met = actions.take_while(|it| !matches!(it, Action::Test(test) if self.fail(test)));
        met.all(|action| match action {
            Action::Test(test) => self.test_alike(test),
            Action::SetMark(value) | Action::SetCtMark(value) => self.share(value),
            Action::NoTrack => true,
            Action::Verdict(verdict) => *verdict != Verdict::Unknown,
            Action::VerdictMap(lookup) => {
                !(self.rules.sets[lookup.set].verdicts).contains(&Verdict::Unknown)
            }
            Action::Effect | Action::Mangle | Action::Unknown => false,
        })
    }

    /// Whether the test is for another protocol or family.
    fn fail(&self, test: &Test) -> bool {
        let Test::Range(value, low, high) = test else {
            return false;
        };
        let known = match (value, self.is_ipv4) {
            (Value::Field(Field::L4Proto), _)
            | (Value::Payload(Header::Network, 9, 1), true)
            | (Value::Payload(Header::Network, 6, 1), false) => IPPROTO_UDP,
            (Value::Field(Field::NfProto), true) => NFPROTO_IPV4,
            (Value::Field(Field::NfProto), false) => NFPROTO_IPV6,
            _ => return false,
        };
        !(low..=high).contains(&&known)
    }

    fn test_alike(&self, test: &Test) -> bool {
        match test {
            Test::Range(value, ..) => self.share(value),
            Test::Member(lookup) => self.look_up_alike(lookup),
            Test::HasEntry => true,
            Test::Counters => false,
            Test::InputBridgePort => true,
            Test::Fixed(truth) => *truth < Truth::Varying,
            Test::Not(test) => self.test_alike(test),
            Test::Any(tests) => tests.iter().all(|it| self.test_alike(it)),
        }
    }

    fn look_up_alike(&self, lookup: &Lookup) -> bool {
        self.rules.sets[lookup.set].result_for_any_key() != Some(Truth::Stateful)
            && lookup.key.iter().all(|(value, _)| self.share(value))
    }

    fn share(&self, value: &Value) -> bool {
        match value {
            Value::Constant(_) | Value::Unknown | Value::Field(_) => true,
            Value::Varying => false,
            &Value::Payload(header, offset, len) => {
                let shared: &[(usize, usize)] = match header {
                    Header::Transport => &[(0, 4)],
                    Header::Network if self.is_ipv4 => &[(0, 2), (6, 10), (12, 20)],
                    Header::Network => &[(0, 4), (6, 40)],
                };
                let (start, end) = (usize::from(offset), usize::from(offset) + usize::from(len));
                shared.iter().any(|it| it.0 <= start && end <= it.1)
            }
            Value::Masked(value, ..) | Value::Shifted(value, _) | Value::Swapped(value, _) => {
                self.share(value)
            }
            Value::Combined(_, values) => values.iter().all(|it| self.share(it)),
            Value::Derived(values) => values.iter().all(|it| self.share(it)),
            Value::Mapped(lookup) => self.look_up_alike(lookup),
        }
    }
}
