// Cuts a call into jobs, and carries out the plan of each.
#pragma once

#include "cpu/calls/plan.h"
#include "cpu/vectors/pool.h"

namespace jsegment {

void run(const Call& call, Pool& pool, Routes forced = 0);

// The two calls that give a weighted gather's gradients.
void run_pair(const Call& table, const Call& weights, Pool& pool, Routes forced = 0);

// The plan of a job's first panel.
Plan first_plan(const Job& job);

// The routes that have run in this process since it was last asked, for the tests.
Routes take_routes_that_ran();

}  // namespace jsegment
