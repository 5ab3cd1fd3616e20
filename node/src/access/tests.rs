use super::*;

fn status(access: &Access, port: Port, call: &str, headers: &[(&str, &str)]) -> u16 {
    let (method, path) = call.split_once(' ').unwrap();
    let request = Request::builder().method(method).uri(path);
    let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
    access.admit(port, &mut request.body(()).unwrap().into_parts().0).map_or_else(|problem| problem.status, |()| 200)
}

#[test]
fn each_role_is_refused_what_it_may_not_do() {
    use Role::{Approve, Check, Edit, Read};
    for role in [Check, Read, Edit, Approve] {
        let (token, entry) = Holder { actor: Actor("a".into()), roles: vec![role] }.mint().unwrap();
        let tokens = Some(ArcSwap::from_pointee(Tokens::parse(&entry).unwrap()));
        let access = Access { tokens, open_checks: false, exposed: Vec::new() };
        for (port, call, allowed) in [
            (Port::Public, "POST /v1/reservations/7/commit", &[Check][..]),
            (Port::Public, "GET /v1/auth/api", &[Check]),
            (Port::Public, "GET /v1/usage", &[Read, Edit, Approve]),
            (Port::Admin, "GET /metrics", &[Read, Edit, Approve]),
            (Port::Admin, "POST /v1/increases", &[Edit]),
            (Port::Admin, "POST /v1/increases/7/approve", &[Approve]),
            (Port::Admin, "DELETE /not/yet/written", &[Edit]),
        ] {
            let expected = if allowed.contains(&role) { 200 } else { 403 };
            assert_eq!(status(&access, port, call, &[("authorization", &format!("bearer {token}"))]), expected);
            assert_eq!(status(&access, port, call, &[("authorization", "Bearer x"), (TOKEN_HEADER, &token)]), expected);
            assert_eq!(status(&access, port, call, &[("authorization", "Bearer x")]), 401);
            assert_eq!(status(&access, port, call, &[]), 401);
        }
        assert_eq!(status(&access, Port::Admin, "GET /readyz", &[]), 200);
        assert_eq!(access.authorize_check(&http::HeaderMap::new()).unwrap_err().status, 401);
    }
}

#[test]
fn a_web_page_cannot_call_a_port_without_tokens() {
    let access = Access::open(&Config::default()).unwrap();
    let own = ("host", "localhost:7402");
    for (headers, expected) in [
        (&[("host", "[::1]:7402")][..], 200),
        (&[own, ("origin", "http://localhost:7402"), ("sec-fetch-site", "same-origin")], 200),
        (&[own, ("origin", "http://localhost:3000")], 403),
        (&[own, ("origin", "null")], 403),
        (&[own, ("sec-fetch-site", "cross-site")], 403),
        (&[("host", "rebound.example:7402"), ("origin", "http://rebound.example:7402")], 403),
    ] {
        assert_eq!(status(&access, Port::Admin, "PUT /v1/catalog", headers), expected, "{headers:?}");
        assert_eq!(status(&access, Port::Public, "POST /v1/events", headers), expected, "{headers:?}");
        assert_eq!(status(&access, Port::Public, "GET /v1/auth/api", headers), 200);
    }
    let by_name = [("host", "localhost.example")];
    assert_eq!(status(&access, Port::Admin, "GET /v1/limits", &by_name), 403);
    assert_eq!(status(&access, Port::Public, "POST /v1/events", &by_name), 200);
}

#[test]
fn beyond_loopback_without_tokens_only_checks_and_probes_can_be_opened() {
    let anywhere = "0.0.0.0:1".parse().unwrap();
    let config = Config { http: anywhere, admin: anywhere, ..Config::default() };
    assert!(Access::open(&config).err().unwrap().to_string().contains("--http 0.0.0.0:1 listens beyond loopback"));
    let access = Access::open(&Config { open_checks: true, ..config }).unwrap();
    assert_eq!(status(&access, Port::Public, "POST /v1/check/batch", &[]), 200);
    assert_eq!(status(&access, Port::Admin, "GET /healthz", &[]), 200);
    assert_eq!(status(&access, Port::Public, "GET /v1/usage", &[]), 403);
    assert_eq!(status(&access, Port::Admin, "GET /v1/limits", &[]), 403);
}
