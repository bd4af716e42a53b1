"""These checks of the scheduler need no model. They serve our policies and a user's."""
