from micro.problems import Sharers as Sharers  # MOVED
from micro.problems import shared_case as shared_case  # MOVED
