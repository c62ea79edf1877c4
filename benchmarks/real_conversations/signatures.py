"""The airline's tools. The recordings don't define them, so these are written from the calls that they hold."""

from typing import Any, NotRequired

from typing_extensions import TypedDict


class Flight(TypedDict):
    flight_number: str
    date: str
    origin: NotRequired[str]
    destination: NotRequired[str]


class Passenger(TypedDict):
    first_name: str
    last_name: str
    dob: str


class Payment(TypedDict):
    payment_id: str
    amount: int


TRIP = {"origin": str, "destination": str}
BAGS = {"total_baggages": int, "nonfree_baggages": int}
PARAMETERS: dict[str, dict[str, Any]] = {
    "book_reservation": {
        "user_id": str,
        **TRIP,
        "flight_type": str,
        "cabin": str,
        "flights": list[Flight],
        "passengers": list[Passenger],
        "payment_methods": list[Payment],
        **BAGS,
        "insurance": str,
    },
    "calculate": {"expression": str},
    "cancel_reservation": {"reservation_id": str},
    "get_reservation_details": {"reservation_id": str},
    "get_user_details": {"user_id": str},
    "list_all_airports": {},
    "search_direct_flight": {**TRIP, "date": str},
    "search_onestop_flight": {**TRIP, "date": str},
    "send_certificate": {"user_id": str, "amount": int},
    "think": {"thought": str},
    "transfer_to_human_agents": {"summary": str},
    "update_reservation_baggages": {"reservation_id": str, **BAGS, "payment_id": str},
    "update_reservation_flights": {"reservation_id": str, "cabin": str, "flights": list[Flight], "payment_id": str},
    "update_reservation_passengers": {"reservation_id": str, "passengers": list[Passenger]},
}
