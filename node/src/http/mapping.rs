//! The file of `--auth-file`: how forward authentication turns a proxy's request into labels and an amount.
//!
//! The client's own headers and query reach the check, so nothing is read unless this file names it.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use anyhow::ensure;
use http::{HeaderName, StatusCode};
use quotamesh_protocol::request::{MAX_LABEL_BYTES, MAX_LABELS};
use serde::Deserialize;

use super::{Fields, Problem};
use crate::check::Labels;

const FORWARDED_FOR: &str = "x-forwarded-for";

#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Mappings {
    #[serde(default)]
    auth: BTreeMap<String, Mapping>,
}

/// One `[auth.NAME]` table, which serves `/v1/auth/NAME`.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub(super) struct Mapping {
    /// NAME, unless two proxies need different mappings of one resource.
    pub resource: Option<String>,
    pub refusal_status: RefusalStatus,
    pub max_wait_ms: Option<u64>,
    amount: u64,
    amount_header: Option<Header>,
    /// How many of the last entries of `X-Forwarded-For` the operator's own proxies wrote.
    trusted_proxies: usize,
    /// One subscriber usually has a whole /64, and could otherwise take a new address for every request.
    ipv6_prefix: u8,
    labels: BTreeMap<String, Source>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "u16")]
pub(super) struct RefusalStatus(pub StatusCode);

#[derive(Debug, Deserialize)]
#[serde(try_from = "String")]
struct Header(HeaderName);

#[derive(Debug, Deserialize)]
#[serde(try_from = "SourceTable")]
enum Source {
    Fixed(String),
    Header { name: HeaderName, default: Option<String> },
    ClientAddress,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "{ header = \"NAME\" }, { value = \"TEXT\" } or { client_address = true }")]
struct SourceTable {
    value: Option<String>,
    header: Option<Header>,
    default: Option<String>,
    #[serde(default)]
    client_address: bool,
}

/// What a resource without a table gets: no labels, and an amount of 1.
static UNMAPPED: Mapping = Mapping::new();

impl Mappings {
    pub fn parse(text: &str) -> anyhow::Result<Mappings> {
        let mappings: Mappings = toml::from_str(text)?;
        for (name, mapping) in &mappings.auth {
            ensure!(mapping.labels.len() <= MAX_LABELS, "[auth.{name}] has more than {MAX_LABELS} labels");
            ensure!(mapping.ipv6_prefix <= 128, "[auth.{name}] has an ipv6_prefix above 128");
        }
        Ok(mappings)
    }

    pub fn get(&self, name: &str) -> &Mapping {
        self.auth.get(name).unwrap_or(&UNMAPPED)
    }
}

impl Mapping {
    const fn new() -> Mapping {
        Mapping {
            resource: None,
            refusal_status: RefusalStatus(StatusCode::TOO_MANY_REQUESTS),
            max_wait_ms: None,
            amount: 1,
            amount_header: None,
            trusted_proxies: 1,
            ipv6_prefix: 64,
            labels: BTreeMap::new(),
        }
    }

    pub fn labels<'a>(&'a self, headers: &'a impl Fields, peer: IpAddr) -> Result<Labels<'a>, Problem> {
        let mut labels = Labels::new();
        for (label, source) in &self.labels {
            let value = match source {
                Source::Fixed(value) => Some(value.into()),
                Source::Header { name, default } => single(headers, name)?.or(default.as_deref()).map(Cow::from),
                Source::ClientAddress => Some(self.client_address(headers, peer)?),
            };
            labels.extend(value.map(|value| (label.into(), value)));
        }
        Ok(labels)
    }

    pub fn amount(&self, headers: &impl Fields) -> Result<u64, Problem> {
        let Some(Header(name)) = &self.amount_header else { return Ok(self.amount) };
        let Some(text) = single(headers, name)? else { return Ok(self.amount) };
        text.parse().map_err(|_| Problem::bad_request(name, "the amount must be a whole number"))
    }

    /// Counts from the right, because a client can write whatever it likes on the left.
    fn client_address<'a>(&self, headers: &'a impl Fields, peer: IpAddr) -> Result<Cow<'a, str>, Problem> {
        let lines = headers.all(FORWARDED_FOR).rev();
        let mut entries = lines.flat_map(|line| line.rsplit(|byte| *byte == b','));
        let Some(entry) = self.trusted_proxies.checked_sub(1).and_then(|skipped| entries.nth(skipped)) else {
            return Ok(self.network_of(peer).into());
        };
        let text = std::str::from_utf8(entry.trim_ascii()).unwrap_or_default();
        match text.parse::<IpAddr>() {
            // The parser accepts only one spelling of an IPv4 address.
            Ok(IpAddr::V4(_)) => Ok(text.into()),
            parsed => match parsed.or_else(|_| text.parse::<SocketAddr>().map(|address| address.ip())) {
                Ok(address) => Ok(self.network_of(address).into()),
                Err(_) => Err(Problem::bad_request(FORWARDED_FOR, format_args!("{text:?} is not an IP address"))),
            },
        }
    }

    fn network_of(&self, address: IpAddr) -> String {
        match address.to_canonical() {
            IpAddr::V6(address) if self.ipv6_prefix < 128 => {
                let network = Ipv6Addr::from_bits(address.to_bits() & !(u128::MAX >> self.ipv6_prefix));
                format!("{network}/{}", self.ipv6_prefix)
            }
            address => address.to_string(),
        }
    }
}

/// With two values, the limiter might count one while the upstream believes the other.
fn single<'a>(headers: &'a impl Fields, name: &HeaderName) -> Result<Option<&'a str>, Problem> {
    let mut values = headers.all(name.as_str());
    let Some(value) = values.next() else { return Ok(None) };
    if values.next().is_some() {
        return Err(Problem::bad_request(name, "this header may be sent only once"));
    }
    let text = std::str::from_utf8(value).map_err(|_| Problem::bad_request(name, "this header is not UTF-8"))?;
    // nginx drops an empty header where the other proxies pass it on.
    Ok(Some(text).filter(|text| !text.is_empty()))
}

impl Default for Mapping {
    fn default() -> Mapping {
        Mapping::new()
    }
}

impl TryFrom<u16> for RefusalStatus {
    type Error = &'static str;

    fn try_from(status: u16) -> Result<RefusalStatus, Self::Error> {
        match status {
            403 => Ok(RefusalStatus(StatusCode::FORBIDDEN)),
            429 => Ok(RefusalStatus(StatusCode::TOO_MANY_REQUESTS)),
            _ => Err("refusal_status is 429, or 403 for nginx"),
        }
    }
}

impl TryFrom<String> for Header {
    type Error = String;

    fn try_from(name: String) -> Result<Header, String> {
        name.parse().map(Header).map_err(|_| format!("{name:?} is not the name of a header"))
    }
}

impl TryFrom<SourceTable> for Source {
    type Error = String;

    fn try_from(table: SourceTable) -> Result<Source, String> {
        if table.value.iter().chain(&table.default).any(|text| text.len() > MAX_LABEL_BYTES) {
            return Err(format!("a label's value is at most {MAX_LABEL_BYTES} bytes"));
        }
        match (table.value, table.header, table.default, table.client_address) {
            (Some(value), None, None, false) => Ok(Source::Fixed(value)),
            (None, Some(Header(name)), default, false) => Ok(Source::Header { name, default }),
            (None, None, None, true) => Ok(Source::ClientAddress),
            _ => Err("give one of `value`, `header` (with an optional `default`) and `client_address = true`".into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The amount and labels that `[auth.api]`, holding `table`, reads from a request.
    fn read(table: &str, headers: &[(&'static str, &str)]) -> Result<String, Problem> {
        let mappings = Mappings::parse(&format!("[auth.api]\n{table}")).unwrap();
        let headers: http::HeaderMap =
            headers.iter().map(|(name, value)| (HeaderName::from_static(name), value.parse().unwrap())).collect();
        let labels = mappings.get("api").labels(&headers, [192, 0, 2, 1].into())?;
        let labels: String = labels.iter().map(|(name, value)| format!(" {name}={value}")).collect();
        Ok(format!("{}{labels}", mappings.get("api").amount(&headers)?))
    }

    #[test]
    fn only_mapped_headers_are_read() {
        let table = r#"labels = { plan = { value = "free" }, key = { header = "X-Key", default = "none" }, team = { header = "X-Team" } }"#;
        assert_eq!(read(table, &[("plan", "pro"), ("amount", "0")]).unwrap(), "1 key=none plan=free");
        assert_eq!(read(table, &[("x-key", "k"), ("x-team", "t")]).unwrap(), "1 key=k plan=free team=t");
        assert_eq!(read(table, &[("x-key", "a"), ("x-key", "b")]).unwrap_err().field.unwrap(), "x-key");
    }

    #[test]
    fn an_amount_is_fixed_unless_a_header_is_mapped() {
        let table = "amount = 5\namount_header = 'X-Cost'";
        assert_eq!(read(table, &[]).unwrap(), "5");
        assert_eq!(read(table, &[("x-cost", "9")]).unwrap(), "9");
        assert_eq!(read(table, &[("x-cost", "-9")]).unwrap_err().status, 400);
    }

    #[test]
    fn the_client_address_is_the_one_that_the_trusted_proxy_saw() {
        let address = |proxies: usize, lines: &[&str]| {
            let headers: Vec<_> = lines.iter().map(|line| ("x-forwarded-for", *line)).collect();
            read(&format!("trusted_proxies = {proxies}\nlabels.ip.client_address = true"), &headers).unwrap()
        };
        assert_eq!(address(1, &["forged, 198.51.100.7"]), "1 ip=198.51.100.7");
        assert_eq!(address(2, &["forged, 198.51.100.7:4000", "203.0.113.1"]), "1 ip=198.51.100.7");
        assert_eq!(address(0, &["198.51.100.7"]), "1 ip=192.0.2.1");
        assert_eq!(address(1, &[]), "1 ip=192.0.2.1");
        assert_eq!(address(1, &["::ffff:198.51.100.7"]), "1 ip=198.51.100.7");
        assert_eq!(address(1, &["2001:DB8:0:1:a:b:c:d"]), "1 ip=2001:db8:0:1::/64");
    }

    #[test]
    fn a_mistake_in_the_file_is_reported_with_its_line() {
        for line in [
            "refusal_status = 200",
            "labels.a = 'text'",
            "labels.a = { header = 'a b' }",
            "labels.a = {}",
            "lables = {}",
        ] {
            let error = Mappings::parse(&format!("[auth.api]\n{line}")).unwrap_err().to_string();
            assert!(error.contains("line 2"), "{error}");
        }
    }
}
