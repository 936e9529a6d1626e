from tests.library.helpers.fixtures import no_scheduler  # noqa: F401
