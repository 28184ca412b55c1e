from ipaddress import IPv4Address, IPv4Network

from hypothesis import given
from hypothesis import strategies as st

from fireyard.control.http.e2b.network.policy import Egress, to_policy
from fireyard.model.egress_rules import EgressRules

addresses = st.integers(0, 63).map(lambda number: IPv4Address("198.51.100.0") + number)
ranges = st.lists(
    st.builds(
        lambda address, length: IPv4Network((address, length), strict=False),
        addresses,
        st.sampled_from([0, 8, 26, 27, 29, 31, 32]),
    ),
    max_size=4,
)


@given(ranges, ranges, st.booleans(), addresses)
def test_an_address_is_open_unless_it_is_denied_and_not_allowed(allow, deny, has_internet, address):
    asked = Egress(allowOut=list(map(str, allow)), denyOut=list(map(str, deny)))

    verdict = EgressRules(to_policy(asked, has_internet, None).policy).judge(address, 22)

    is_denied = not has_internet or any(address in it for it in deny)
    assert verdict.is_allowed == (any(address in it for it in allow) or not is_denied)
