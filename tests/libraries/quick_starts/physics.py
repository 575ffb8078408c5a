"""PINA: a network that learns the solution of u' = -u from the equation alone."""

import json

import torch
from pina import Condition, Trainer
from pina.domain import CartesianDomain
from pina.equation import Equation
from pina.equation.zoo import FixedValue
from pina.model import FeedForward
from pina.operator import grad
from pina.problem import SpatialProblem
from pina.solver import PhysicsInformedSingleModelSolver


class Decay(SpatialProblem):
    output_variables = ["u"]
    spatial_domain = CartesianDomain({"x": [0, 1]})
    domains = {"start": CartesianDomain({"x": 0.0}), "inside": spatial_domain}
    conditions = {
        "start": Condition(domain="start", equation=FixedValue(1.0)),
        "inside": Condition(domain="inside", equation=Equation(lambda x, u: grad(u, x) + u)),
    }


torch.manual_seed(0)
problem = Decay()
problem.discretise_domain(n=20, mode="grid")
model = FeedForward(input_dimensions=1, output_dimensions=1, layers=[8, 8])
trainer = Trainer(PhysicsInformedSingleModelSolver(problem, model), max_epochs=10, accelerator="cpu")
trainer.train()
solution = model(torch.linspace(0, 1, 3).unsqueeze(1)).flatten().tolist()
print("numbers", json.dumps([trainer.callback_metrics["train_loss"].item(), *solution]))
