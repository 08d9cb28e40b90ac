#pragma once

// Keys, values and reports as Python objects. Text that is not UTF-8 travels as file names do.

#include "python/gil.h"
#include "shardkeep/manager.h"

namespace shardkeep::python {

nb::object from_text(std::string_view text);

/// A path is a tuple of steps: a str, an int, or a pair of a Key::Step::Kind and an index.
Key to_key(nb::handle path);
nb::tuple from_key(const Key& key);

/// `object` must be made of the types that a Value has.
Value to_value(nb::handle object);
nb::object from_value(const Value& value);

/// To and from shardkeep.Error.
Error to_error(nb::handle error);
nb::object from_error(const Error& error);

/// The fields of the Python class of the same name.
nb::dict from_report(const Report& report);
nb::dict from_report(const LoadReport& report);

}  // namespace shardkeep::python
