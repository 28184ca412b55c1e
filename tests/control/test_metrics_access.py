"""Who may read /metrics on the API's port."""


async def test_beyond_loopback_metrics_need_an_operators_key(start_control):
    control = await start_control(listen_address="0.0.0.0")  # The test's server stays on loopback.
    tenant = await control.new_tenant("acme")

    async with control.http_with(tenant.key) as other:
        assert (await other.get("/metrics")).status_code == 403
        del other.headers["Authorization"]
        assert (await other.get("/metrics")).status_code == 401
    assert "fireyard_api_requests_total" in (await control.http.get("/metrics")).text


async def test_on_loopback_metrics_need_no_key(start_control):
    control = await start_control()
    del control.http.headers["Authorization"]

    assert "fireyard_api_requests_total" in (await control.http.get("/metrics")).text
