#include "python/values.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "codec/value_codec.h"

namespace shardkeep::python {
namespace {

nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

std::string_view text_in(nb::handle bytes) {
  const auto held = nb::borrow<nb::bytes>(bytes);
  return {held.c_str(), held.size()};
}

Bytes to_bytes(nb::handle bytes) {
  const ByteSpan span = bytes_of(text_in(bytes));
  return {span.begin(), span.end()};
}

std::string to_text(nb::handle text) {
  if (PyUnicode_IS_ASCII(text.ptr()) != 0) return std::string(nb::cast<std::string_view>(text));
  return std::string(
      text_in(checked(PyUnicode_AsEncodedString(text.ptr(), "utf-8", "surrogateescape"))));
}

Value to_integer(nb::handle number) {
  if (std::int64_t small = 0; nb::try_cast(number, small)) return small;
  const nb::object magnitude = number.attr("__abs__")();
  const auto length = (nb::cast<std::size_t>(magnitude.attr("bit_length")()) + 7) / 8;
  return Value::BigInteger{number.attr("__lt__")(0).is(Py_True),
                           to_bytes(magnitude.attr("to_bytes")(length, "little"))};
}

/// Takes the least that `object` needs when it is encoded from `room`. Parts that are shared can
/// make a small object a huge value, so this stops once there is no room left.
void measure(nb::handle object, std::int64_t& room) {
  constexpr std::int64_t kNodeBytes = 8;
  const bool is_text = nb::isinstance<nb::str>(object) || nb::isinstance<nb::bytes>(object);
  room -= kNodeBytes + (is_text ? static_cast<std::int64_t>(nb::len(object)) : 0);
  if (room < 0) fail(ErrorCode::kInvalidArgument, "it is over 1 GiB; store it as a tensor");
  if (nb::isinstance<nb::dict>(object)) {
    for (const auto [key, item] : nb::borrow<nb::dict>(object)) {
      measure(key, room);
      measure(item, room);
    }
  } else if (nb::isinstance<nb::list>(object) || nb::isinstance<nb::tuple>(object)) {
    for (const nb::handle item : object) measure(item, room);
  }
}

Value convert(nb::handle object);

Value::List to_list(nb::handle items) {
  Value::List list;
  list.reserve(nb::len(items));
  for (const nb::handle item : items) list.push_back(convert(item));
  return list;
}

Value convert(nb::handle object) {
  if (object.is_none()) return nullptr;
  if (nb::isinstance<nb::bool_>(object)) return object.is(Py_True);
  if (nb::isinstance<nb::int_>(object)) return to_integer(object);
  if (nb::isinstance<nb::float_>(object)) return nb::cast<double>(object);
  if (nb::isinstance<nb::str>(object)) return to_text(object);
  if (nb::isinstance<nb::bytes>(object)) return to_bytes(object);
  if (nb::isinstance<nb::list>(object)) return to_list(object);
  if (nb::isinstance<nb::tuple>(object)) return Value::Tuple{to_list(object)};
  Value::Map map;
  for (const auto [key, item] : nb::cast<nb::dict>(object)) {
    map.emplace_back(convert(key), convert(item));
  }
  return map;
}

struct ToPython {
  nb::object operator()(std::nullptr_t) const { return nb::none(); }
  nb::object operator()(bool truth) const { return nb::bool_(truth); }
  nb::object operator()(std::int64_t number) const { return nb::int_(number); }
  nb::object operator()(double number) const { return nb::float_(number); }
  nb::object operator()(const std::string& text) const { return from_text(text); }
  nb::object operator()(const Bytes& bytes) const { return nb::bytes(bytes.data(), bytes.size()); }

  nb::object operator()(const Value::BigInteger& number) const {
    const nb::object magnitude =
        nb::int_(0).attr("from_bytes")((*this)(number.magnitude), "little");
    return number.negative ? -magnitude : magnitude;
  }

  nb::object operator()(const Value::List& items) const {
    nb::list list;
    for (const Value& item : items) list.append(from_value(item));
    return list;
  }

  nb::object operator()(const Value::Tuple& tuple) const { return nb::tuple((*this)(tuple.items)); }

  nb::object operator()(const Value::Map& map) const {
    nb::dict dict;
    for (const auto& [key, item] : map) dict[from_value(key)] = from_value(item);
    return dict;
  }
};

nb::list from_keys(const std::vector<Key>& keys) {
  nb::list paths;
  for (const Key& key : keys) paths.append(from_key(key));
  return paths;
}

}  // namespace

nb::object from_text(std::string_view text) {
  const auto length = static_cast<Py_ssize_t>(text.size());
  return checked(PyUnicode_DecodeUTF8(std::to_address(text.begin()), length, "surrogateescape"));
}

// This must not fail, whatever the text: the other ranks are waiting to hear of the error.
Error to_error(nb::handle error) {
  const auto escaped = [](nb::handle text) {
    if (text.is_none()) return std::string();
    return std::string(text_in(nb::str(text).attr("encode")("utf-8", "backslashreplace")));
  };
  return {nb::cast<ErrorCode>(error.attr("code")),
          escaped(error),
          {nb::cast<std::optional<int>>(error.attr("rank")), escaped(error.attr("key")),
           escaped(error.attr("file"))}};
}

nb::object from_error(const Error& error) {
  const auto if_any = [](const std::string& text) {
    return text.empty() ? nb::none() : from_text(text);
  };
  return nb::module_::import_("shardkeep._errors")
      .attr("Error")(error.code(), from_text(error.what()), error.rank(), if_any(error.key()),
                     if_any(error.file()));
}

Key to_key(nb::handle path) {
  Key key;
  for (const nb::handle step : nb::tuple(path)) {
    if (nb::isinstance<nb::str>(step)) {
      key = key.child(to_text(step));
    } else if (nb::isinstance<nb::tuple>(step)) {
      key = key.child(nb::cast<std::int64_t>(step[1]),
                      static_cast<Key::Step::Kind>(nb::cast<int>(step[0])));
    } else {
      key = key.child(nb::cast<std::int64_t>(step));
    }
  }
  return key;
}

nb::tuple from_key(const Key& key) {
  nb::list path;
  for (const Key::Step& step : key.steps()) {
    if (step.kind == Key::Step::Kind::kText) {
      path.append(from_text(step.text));
    } else if (step.kind == Key::Step::Kind::kInteger) {
      path.append(step.number);
    } else {
      path.append(nb::make_tuple(static_cast<int>(step.kind), step.number));
    }
  }
  return nb::tuple(path);
}

Value to_value(nb::handle object) {
  std::int64_t room = kMaxValueBytes;
  measure(object, room);
  return convert(object);
}

nb::object from_value(const Value& value) { return std::visit(ToPython(), value.variant()); }

nb::dict from_report(const Report& report) {
  nb::dict phases;
  for (const Report::Phase& phase : report.phases) phases[phase.name.c_str()] = phase.time.count();
  nb::list warnings;
  for (const std::string& warning : report.warnings) warnings.append(from_text(warning));
  nb::dict fields;
  fields["bytes"] = report.bytes;
  fields["blocked"] = report.blocked.count();
  fields["phases"] = phases;
  fields["pool_peak"] = report.pool_peak;
  fields["slowest_rank"] = report.slowest_rank;
  fields["warnings"] = warnings;
  fields["removed_steps"] = report.removed_steps;
  return fields;
}

nb::dict from_report(const LoadReport& report) {
  nb::dict fields = from_report(static_cast<const Report&>(report));
  fields["missing"] = from_keys(report.missing);
  fields["unused"] = from_keys(report.unused);
  fields["cast"] = from_keys(report.cast);
  fields["padded"] = from_keys(report.padded);
  return fields;
}

}  // namespace shardkeep::python
