"""The ops that core defines: public function, checks, reference and conformance cases."""
